{% include "prelude.cuh" %}

// Puts 16-bit tokens into the order of a weight's stored columns: out[i] = x[columns[i]], or zero for a
// negative index. A block takes one token. It copies the row to shared memory first if that has room, since
// scattered reads cost far less there. Blocks that differ in y share one token's output.
constexpr int K = {{ spec.k }};
constexpr bool STAGED = {{ spec.staged }};

{% include "chunks.cuh" %}

{{ spec.params.declaration }}

struct Sources {
  Chunk halves[2];

  DEVICE void load(const Params& p, int octet) {
    if (octet < p.octets) halves[0] = p.columns[2 * octet], halves[1] = p.columns[2 * octet + 1];
  }
  DEVICE Chunk gather(const u16* row) const {
    Chunk values = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 k = halves[i / 4].words[i % 4];
      if (k < K) values.words[i / 2] |= u32(row[k]) << 16 * (i % 2);
    }
    return values;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  const i64 token = blockIdx.x;
  const int first = blockIdx.y * THREADS + threadIdx.x, stride = p.spans * THREADS;
  Sources next = {};
  ptx::launch_dependents();
  next.load(p, first);
  ptx::wait_for_inputs();

  const u8* row = p.x + token * p.x_pitch;
  if constexpr (STAGED) {
    constexpr int CHUNKS = SHARED_BYTES / 16;
    Chunk* staged = shared<Chunk[CHUNKS]>();
#pragma unroll
    for (int pass = 0; pass < ceil_div(CHUNKS, THREADS); ++pass)
      if (const int c = pass * THREADS + threadIdx.x; c < CHUNKS) staged[c] = load_chunk<2 * K>(row, 16 * c);
    ptx::sync_block();
    row = reinterpret_cast<const u8*>(staged);
  }
  for (int octet = first; octet < p.octets; octet += stride) {
    const Sources sources = next;
    next.load(p, octet + stride);
    p.out[token * p.octets + octet] = sources.gather(reinterpret_cast<const u16*>(row));
  }
}
