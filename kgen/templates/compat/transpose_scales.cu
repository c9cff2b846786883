{% include "prelude.cuh" %}

// Rewrites float32 scales [batch][rows][columns], in any strides, with rows innermost. A block takes a tile
// of 32 rows by 64 columns, and each lane stores for one row. The job is so small that latency decides,
// so every thread has all its loads in flight at once.
constexpr bool PACKED = {{ spec.packed }};  // four columns' exponent bytes make one word
constexpr bool STAGED = {{ spec.staged }};  // the input runs along columns, so shared memory turns it
constexpr int TILE_ROWS = 32, TILE_COLUMNS = 64, WARPS = THREADS / 32;
constexpr int PER_WORD = PACKED ? 4 : 1, PER_THREAD = TILE_COLUMNS / WARPS;

{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 batch = blockIdx.x / p.row_tiles;
  const int top = (blockIdx.x - batch * p.row_tiles) * TILE_ROWS, left = blockIdx.y * TILE_COLUMNS;
  const u32* corner = p.scales + batch * p.batch_stride + top * p.row_stride + left * p.column_stride;
  const auto load = [&](int row, int column) {
    const bool inside = top + row < p.rows && left + column < p.columns;
    return inside ? corner[row * p.row_stride + column * p.column_stride] : 0;
  };
  ptx::launch_dependents();
  ptx::wait_for_inputs();

  u32 values[PER_THREAD];
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i)
    values[i] = STAGED ? load(i / 2 * WARPS + warp, i % 2 * 32 + lane) : load(lane, warp * PER_THREAD + i);
{% if spec.staged %}
  auto& tile = shared<u32[TILE_ROWS][TILE_COLUMNS + 1]>();  // an odd pitch keeps both passes off bank conflicts
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) tile[i / 2 * WARPS + warp][i % 2 * 32 + lane] = values[i];
  ptx::sync_block();
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) values[i] = tile[lane][warp * PER_THREAD + i];
{% endif %}

  const int words = ceil_div(p.columns, PER_WORD), first = (left + warp * PER_THREAD) / PER_WORD;
  u32* out = p.out + (i64(batch) * words + first) * p.pitch + top + lane;
#pragma unroll
  for (int i = 0; i < PER_THREAD / PER_WORD; ++i) {
    u32 word = 0;
#pragma unroll
    for (int part = 0; part < PER_WORD; ++part)
      word |= PACKED ? (values[PER_WORD * i + part] >> 23 & 0xFF) << 8 * part : values[i];
    if (top + lane < p.rows && first + i < words) out[i64(i) * p.pitch] = word;
  }
}
