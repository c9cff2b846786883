{% include "prelude.cuh" %}

// Quantizes activations to 8 bits, one token to a block.
constexpr int K = {{ problem.k }};
constexpr bool TOKENS_GROUPED = {{ problem.tokens_grouped }};  // a scale for each 128 values, not one a token

{% include "chunks.cuh" %}

{% include "prologues/quantize.cuh" %}

{% if spec.normed %}
{% include "prologues/norm.cuh" %}

// A thread quantizes the octets that it normalized, so no barrier lies between.
struct Normed {
  Row row[ROW_OCTETS];
  float squares[NORM_RUNS];
};

{% endif %}
{{ spec.params.declaration }}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  constexpr int OUT_PITCH = ceil_div(K, 16) * 16;
  const i64 token = blockIdx.x;
  const u8* row = p.x + token * p.x_pitch;
  ptx::launch_dependents();
  const float static_scale = !TOKENS_GROUPED && p.static_scale ? *p.static_scale : 0.f;
{% if spec.normed %}
  Normed& normed = shared<Normed, 64>();
  prefetch_gains(p.norm);
  ptx::wait_for_inputs();
  normalize_row(p.norm, row, token, normed.row, normed.squares);
  row = reinterpret_cast<const u8*>(normed.row);
{% else %}
  ptx::wait_for_inputs();
{% endif %}
  quantize_row<THREADS, OUT_PITCH>(row, p.out + token * OUT_PITCH, p.scales + token * p.token_stride, p.group_stride,
                                   shared<float[THREADS / 32]>(), static_scale);
}
