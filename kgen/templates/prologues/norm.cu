{% include "prelude.cuh" %}

// RMSNorm, one token to a block.
constexpr int K = {{ spec.k }};
using Input = {{ spec.dtype }};

{% include "chunks.cuh" %}

{% include "prologues/norm.cuh" %}

{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  const i64 token = blockIdx.x;
  ptx::launch_dependents();
  prefetch_gains(p.norm);
  ptx::wait_for_inputs();
  normalize_row(p.norm, p.x + token * p.x_pitch, token, p.out + token * ROW_OCTETS, shared<float[NORM_RUNS]>());
}
