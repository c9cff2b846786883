{% include "prelude.cuh" %}

// Puts tokens and their scales into expert order: row i is token rows[i], or zeros if there is no such token.
// A block takes one row.
constexpr int ROW_BYTES = {{ spec.row_bytes }};
constexpr int CHUNKS = ceil_div(ROW_BYTES, 16);

{% include "chunks.cuh" %}

{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  const i64 row = blockIdx.x;
  ptx::launch_dependents();
  ptx::wait_for_inputs();
  const u32 token = p.rows[row];
  const bool exists = token < u32(p.tokens);
#pragma unroll 4
  for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += THREADS)
    p.out[row * CHUNKS + chunk] = exists ? load_chunk<ROW_BYTES>(p.x + token * p.x_pitch, 16 * chunk) : Chunk{};
  for (int word = threadIdx.x; word < p.words; word += THREADS)
    p.out_scales[i64(word) * p.out_stride + row] = exists ? p.scales[token * p.token_stride + word * p.word_stride] : 0;
}
