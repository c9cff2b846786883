{% include "prelude.cuh" %}

// Expands packed 4-bit activations to int8, for the mainloops that copy their operands as they are.
constexpr int K = {{ spec.k }};
constexpr int ROWS = {{ spec.rows }};  // to a block

{% include "chunks.cuh" %}

{% include "formats/codebook.cuh" %}

{% include "prologues/expand.cuh" %}

{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  constexpr int OUT_PITCH = ceil_div(K, 128) * 128;
  const i64 first = i64(blockIdx.x) * ROWS;
  ptx::launch_dependents();
  ptx::prefetch_line(p.codebook);
  ptx::wait_for_inputs();
  expand_rows<THREADS>(Codebook(p.codebook), p.x + first * p.x_pitch, p.x_pitch, p.out + first * OUT_PITCH,
                       OUT_PITCH, smaller(ROWS, p.m - first), threadIdx.x);
}
