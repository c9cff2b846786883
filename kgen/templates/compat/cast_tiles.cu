{% include "prelude.cuh" %}

// Casts a matrix with rows of K to e4m3, one 128x128 tile to a block. A thread keeps eight columns of every
// DOWN-th row in registers, so the input is read once.
constexpr int K = {{ problem.k }};
constexpr bool BY_COLUMN = {{ spec.by_column }};  // a scale for each column of the tile, not one for it all
constexpr bool TOKENS_GROUPED = true;
constexpr int TILE = 128, ACROSS = TILE / 8, DOWN = THREADS / ACROSS, DEPTH = TILE / DOWN, WARPS = THREADS / 32;

{% include "chunks.cuh" %}

{% include "prologues/quantize.cuh" %}

{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  auto& by_warp = shared<float[WARPS][8][ACROSS]>();
  const int across = threadIdx.x % ACROSS, column = blockIdx.y * TILE + 8 * across;
  const i64 top = i64(blockIdx.x) * TILE + threadIdx.x / ACROSS;
  ptx::launch_dependents();
  ptx::wait_for_inputs();

  Octet<Input, K> x[DEPTH] = {};
#pragma unroll
  for (int d = 0; d < DEPTH; ++d)
    if (top + d * DOWN < p.rows) x[d].load(p.x + (top + d * DOWN) * p.x_pitch, column);

  constexpr int SCALES = BY_COLUMN ? 8 : 1;  // of this thread
  float largest[SCALES] = {};
#pragma unroll
  for (int d = 0; d < DEPTH; ++d)
#pragma unroll
    for (int i = 0; i < 8; ++i) largest[i % SCALES] = ptx::max_or_nan(largest[i % SCALES], fabsf(x[d][i]));
#pragma unroll
  for (int i = 0; i < SCALES; ++i) {
    if (!BY_COLUMN) largest[i] = largest_across<ACROSS>(largest[i]);
    largest[i] = ptx::max_or_nan(largest[i], ptx::shuffle_xor(largest[i], ACROSS));
    if (threadIdx.x % 32 < ACROSS) by_warp[threadIdx.x / 32][i][across] = largest[i];
  }
  ptx::sync_block();

  float multipliers[SCALES];
#pragma unroll
  for (int i = 0; i < SCALES; ++i) {
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) largest[i] = ptx::max_or_nan(largest[i], by_warp[warp][i][across]);
    const Range range(largest[i]);
    multipliers[i] = range.multiplier;
    if (BY_COLUMN && threadIdx.x < ACROSS && column + i < K)
      p.scales[i64(blockIdx.x) * K + column + i] = range.scale;
    if (!BY_COLUMN && threadIdx.x == 0) p.scales[i64(blockIdx.x) * ceil_div(K, TILE) + blockIdx.y] = range.scale;
  }

#pragma unroll
  for (int d = 0; d < DEPTH; ++d) {
    if (top + d * DOWN >= p.rows || column >= K) return;
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      bytes |= u64(ptx::pack<e4m3>(x[d][i] * multipliers[i % SCALES],
                                   x[d][i + 1] * multipliers[(i + 1) % SCALES])) << 8 * i;
    u8* to = p.out + (top + d * DOWN) * K + column;
    if constexpr (K % 8 == 0) *reinterpret_cast<u64*>(to) = bytes;
    else
      for (int i = 0; i < 8 && column + i < K; ++i) to[i] = u8(bytes >> 8 * i);
  }
}
