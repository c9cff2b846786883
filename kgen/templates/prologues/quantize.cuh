using Input = {{ problem.dtype }};

// A Range has what a run of values is multiplied by, given the largest of them, and the scale that undoes it.
// A static scale, unless it is zero, takes that scale's place, and values beyond its reach saturate.
// Adding `largest * 0` to it makes the scale NaN for a token that is not finite.
{% include activations.template | string %}

DEVICE u64 quantized(const Range& range, const Octet<Input, K>& x) {
  const u32 low = ptx::prmt(range.pair(x[0], x[1]), range.pair(x[2], x[3]), 0x5410);
  return u64(ptx::prmt(range.pair(x[4], x[5]), range.pair(x[6], x[7]), 0x5410)) << 32 | low;
}

DEVICE float largest_of(const Octet<Input, K>& x) {
  float largest = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = ptx::max_or_nan(largest, fabsf(x[i]));
  return largest;
}

template <int LANES> DEVICE float largest_across(float largest) {
#pragma unroll
  for (int mask = 1; mask < LANES; mask *= 2) largest = ptx::max_or_nan(largest, ptx::shuffle_xor(largest, mask));
  return largest;
}

// Each TEAM of a block's threads quantizes one row, and writes LENGTH bytes: zeros follow the K values.
// `scratch` holds a float for each warp of the block, and every thread must come here.
template <int TEAM, int LENGTH>
DEVICE void quantize_row(const u8* from, u8* to, float* scales, i64 scale_pitch, float* scratch,
                         float static_scale = 0.f) {
  constexpr int STRIDE = 8 * TEAM, PASSES = ceil_div(LENGTH, STRIDE);
  constexpr int IN_FLIGHT = smaller(PASSES, 8 / sizeof(Input));
  const int member = threadIdx.x % TEAM;
  Octet<Input, K> x[IN_FLIGHT];
  const auto load = [&](int pass) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) x[i].load(from, (pass + i) * STRIDE + 8 * member);
  };

  float largest = 0.f;
  if constexpr (!TOKENS_GROUPED) {
#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass += IN_FLIGHT) {
      load(pass);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) largest = ptx::max_or_nan(largest, largest_of(x[i]));
    }
    largest = largest_across<32>(largest);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = largest;
    ptx::sync_block();
#pragma unroll
    for (int warp = 0; warp < TEAM / 32; ++warp)
      largest = ptx::max_or_nan(largest, scratch[threadIdx.x / TEAM * (TEAM / 32) + warp]);
  }

#pragma unroll 1
  for (int pass = 0; pass < PASSES; pass += IN_FLIGHT) {
    if (TOKENS_GROUPED || PASSES > IN_FLIGHT) load(pass);  // a short row is still in registers
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int k = (pass + i) * STRIDE + 8 * member;
      const Range range(TOKENS_GROUPED ? largest_across<16>(largest_of(x[i])) : largest, static_scale);
      if (k < LENGTH) *reinterpret_cast<u64*>(to + k) = k < K ? quantized(range, x[i]) : 0;
      if (TOKENS_GROUPED ? k % 128 == 0 && k < K : k == 0) scales[k / 128 * scale_pitch] = range.scale;
    }
  }
}
