{% include "prelude.cuh" %}

// Packs the exponent bytes of float32 scales [rows][columns] down each column, four to a word. The rows come
// in groups of uneven size, and each group starts a new word. blockIdx.x is the row of words.
constexpr int SCALE_K = 128, PER_THREAD = 4;

{{ spec.params.declaration }}

struct Rows { int first, count; };

DEVICE int sum_before(int own) {
  const int lane = threadIdx.x % 32;
  int sum = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = ptx::shuffle(sum, larger(lane - step, 0));
    if (lane >= step) sum += earlier;
  }
  return sum - own;
}

// The input rows of one row of words. Each lane takes a run of groups, and one of them finds it.
DEVICE Rows rows_of(const Params& p, int word) {
  const int lane = threadIdx.x % 32, run = ceil_div(p.groups, 32);
  const int begin = lane * run, end = smaller(begin + run, p.groups);
  // The host has checked only its own copy of the sizes.
  const auto height = [&](int group) {
    return smaller((u32(larger(p.ks[i64(group) * p.ks_stride], 0)) + SCALE_K - 1) / SCALE_K, p.rows);
  };
  int rows = 0, words = 0;
#pragma unroll 4
  for (int group = begin; group < end; ++group) rows += height(group), words += ceil_div(height(group), 4);
  rows = sum_before(rows);
  word -= sum_before(words);

  Rows found = {0, 0};
  for (int group = begin; group < end && word >= 0; ++group) {
    if (4 * word < height(group)) found = {rows + 4 * word, height(group) - 4 * word};
    rows += height(group), word -= ceil_div(height(group), 4);
  }
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) {
    found.first |= ptx::shuffle(found.first, lane ^ mask);
    found.count |= ptx::shuffle(found.count, lane ^ mask);
  }
  return found;
}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  ptx::launch_dependents();
  ptx::wait_for_inputs();
  const Rows rows = rows_of(p, blockIdx.x);
  const int left = blockIdx.y * PER_THREAD * THREADS + threadIdx.x;

  u32 words[PER_THREAD] = {};
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i)
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int column = left + i * THREADS;
      const u32 row = rows.first + part;
      const bool inside = column < p.columns && part < rows.count && row < u32(p.rows);
      const u32 scale = inside ? p.scales[row * p.row_stride + column * p.column_stride] : 0;
      words[i] |= (scale >> 23 & 0xFF) << 8 * part;
    }
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i)
    if (left + i * THREADS < p.columns) p.out[i64(blockIdx.x) * p.columns + left + i * THREADS] = words[i];
}
