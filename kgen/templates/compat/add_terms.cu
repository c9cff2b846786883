{% include "prelude.cuh" %}

// Adds each token's products into the caller's float32 output, the smallest term first.
{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  const i64 token = blockIdx.x;
  ptx::launch_dependents();
  ptx::wait_for_inputs();
  for (int channel = blockIdx.y * THREADS + threadIdx.x; channel < p.n; channel += gridDim.y * THREADS) {
    float sum = 0.f;
#pragma unroll
    for (int term = 2; term >= 0; --term)
      if (term < p.terms) sum += p.products[(token * p.terms + term) * p.n + channel];
    p.out[token * p.token_stride + channel * p.channel_stride] += sum;
  }
}
