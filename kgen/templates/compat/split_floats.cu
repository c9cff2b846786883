{% include "prelude.cuh" %}

// Writes each float32 token as three bfloat16 tokens whose sum it is: three mantissas of 8 bits hold all 24.
{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  const i64 token = blockIdx.x;
  const int k = blockIdx.y * THREADS + threadIdx.x;
  ptx::launch_dependents();
  ptx::wait_for_inputs();
  if (k >= p.pitch) return;

  float rest = k < p.k ? p.x[token * p.token_stride + k * p.k_stride] : 0.f;
#pragma unroll
  for (int term = 0; term < 3; ++term) {
    const u32 top = ptx::as_bits(rest) & 0xFFFF0000;  // truncated, since rounding could overflow
    p.terms[(3 * token + term) * p.pitch + k] = u16(top >> 16);
    rest = rest == ptx::as_float(top) ? 0.f : rest - ptx::as_float(top);  // infinity leaves nothing, not NaN
  }
}
