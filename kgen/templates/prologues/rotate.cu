{% include "prelude.cuh" %}

// Quantizes activations to 4 bits: norm, permutation, signs, block Hadamard transform, nearest code.
//
// blockIdx.x is the token. Its row is cut into spans, which the blocks along y share out. A thread holds
// 16 values of a span, and transforms four bits of their index at a time, from the top bits down:
// it gathers with neighbouring threads side by side, and ends with 16 neighbours to pack.
constexpr int K = {{ spec.k }};
constexpr int HADAMARD = {{ spec.hadamard }};
constexpr int SPAN = 16 * THREADS;
constexpr bool STAGED = {{ spec.staged }};  // the gather reads a copy of the row in shared memory
using Input = {{ spec.dtype }};
using Index = {{ spec.index }};

{% include "chunks.cuh" %}

{{ spec.params.declaration }}

struct Shared {
  Octet<Input, K> row[STAGED ? ceil_div(K, 8) : 1];
  float exchange[SPAN + SPAN / 16];  // padded against bank conflicts
  float squares[THREADS / 32];
  float boundaries[16];
};

// The index, within a span, of a thread's value i while it holds the four bits from LOW up.
template <int LOW> DEVICE int position(int i) {
  return threadIdx.x / LOW * (16 * LOW) + i * LOW + threadIdx.x % LOW;
}

// The butterflies whose strides are from LOW to below END.
template <int LOW, int END> DEVICE void transform(float (&v)[16]) {
#pragma unroll
  for (int stride = 1; stride < 16; stride *= 2)
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (stride * LOW < smaller(END, HADAMARD) && !(i & stride)) {
        const float a = v[i], b = v[i + stride];
        v[i] = a + b;
        v[i + stride] = a - b;
      }
}

// A thread writes where it last read, so one barrier is enough.
template <int FROM, int TO> DEVICE void exchange(Shared& s, float (&v)[16]) {
#pragma unroll
  for (int i = 0; i < 16; ++i) s.exchange[position<FROM>(i) + position<FROM>(i) / 16] = v[i];
  ptx::sync_block();
#pragma unroll
  for (int i = 0; i < 16; ++i) v[i] = s.exchange[position<TO>(i) + position<TO>(i) / 16];
}

// Every block of a token sums in the same order, so all get the same bits.
DEVICE float stage_and_measure(Shared& s, const u8* row) {
  float squares = 0.f;
#pragma unroll 4
  for (int first = 0; first < K; first += 8 * THREADS) {
    const int k = first + 8 * threadIdx.x;
    Octet<Input, K> x;
    x.load(row, k);
    if (STAGED && k < K) s.row[k / 8] = x;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(x[i], x[i], squares);
  }
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) squares += ptx::shuffle_xor(squares, mask);
  if (threadIdx.x % 32 == 0) s.squares[threadIdx.x / 32] = squares;
  ptx::sync_block();
  squares = 0.f;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) squares += s.squares[warp];
  return sqrtf(squares);
}

// Where a thread's 16 values come from.
struct Sources {
  u32 index[16];
  i8 sign[16];

  DEVICE void fetch(const Params& p, int span) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int k = span * SPAN + position<THREADS>(i);
      const bool inside = K % SPAN == 0 || k < K;
      index[i] = inside ? u32(p.permutation[k]) : 0;
      sign[i] = inside ? p.signs[k] : 0;
    }
  }
  DEVICE float value(const Input* row, int i) const {
    return ptx::to_float(row[index[i] < K ? index[i] : K - 1]) * float(sign[i]);
  }
};

DEVICE u32 nearest_code(const Shared& s, float value) {
  u32 code = 0;
#pragma unroll
  for (int step = 8; step > 0; step /= 2) code += s.boundaries[code + step - 1] < value ? step : 0;
  return code;
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ spec.blocks_per_sm }})
{{ spec.name }}(const __grid_constant__ Params p) {
  constexpr int SPANS = ceil_div(K, SPAN), OUT_PITCH = ceil_div(K, 32) * 16;
  constexpr int JOINED = larger(HADAMARD / SPAN, 1);  // spans in one Hadamard block
  constexpr int MIDDLE = smaller(THREADS, 16);
  Shared& s = shared<Shared>();
  const i64 token = blockIdx.x;
  const u8* row = p.x + token * p.x_pitch;

  ptx::launch_dependents();
  if (token == 0 && blockIdx.y * SPAN + 16 * threadIdx.x < K) {
    ptx::prefetch_line(p.permutation + blockIdx.y * SPAN + 16 * threadIdx.x);
    ptx::prefetch_line(p.signs + blockIdx.y * SPAN + 16 * threadIdx.x);
    ptx::prefetch_line(p.boundaries);
  }
  ptx::wait_for_inputs();

  Sources sources;
  sources.fetch(p, blockIdx.y / JOINED * JOINED);
  const float boundary = p.boundaries[smaller(threadIdx.x, 14)];
  const float norm = stage_and_measure(s, row), gain = p.gain / (norm + p.eps);
  if (threadIdx.x < 15) s.boundaries[threadIdx.x] = boundary;  // read only after an exchange's barrier
  if (threadIdx.x == 0 && blockIdx.y == 0) p.norms[token] = norm;
  const Input* values = reinterpret_cast<const Input*>(STAGED ? reinterpret_cast<const u8*>(s.row) : row);

  for (int span = blockIdx.y; span < SPANS; span += gridDim.y) {
    // The butterflies between spans come first: they add or subtract whole spans.
    float v[16] = {};
#pragma unroll 1
    for (int part = 0; part < JOINED; ++part) {
      if (span != blockIdx.y || part > 0) sources.fetch(p, span / JOINED * JOINED + part);
      float sign = 1.f;
#pragma unroll
      for (int bit = 1; bit < JOINED; bit *= 2) sign = span & part & bit ? -sign : sign;
#pragma unroll
      for (int i = 0; i < 16; ++i) v[i] = fmaf(sign, sources.value(values, i), v[i]);
    }
    transform<THREADS, SPAN>(v);
    if (span != blockIdx.y) ptx::sync_block();  // the last span has left the exchange buffer
    exchange<THREADS, MIDDLE>(s, v);
    transform<MIDDLE, THREADS>(v);
    exchange<MIDDLE, 1>(s, v);
    transform<1, MIDDLE>(v);

    const int k = span * SPAN + position<1>(0);
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (K % 32 == 0 || k + i < K) codes |= u64(nearest_code(s, v[i] * gain)) << 4 * i;
    if (k < 2 * OUT_PITCH) *reinterpret_cast<u64*>(p.out + token * OUT_PITCH + k / 2) = codes;
  }
}
