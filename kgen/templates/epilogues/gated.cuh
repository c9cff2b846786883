// Epilogue: activation(gate) * up, from float32 values that have not been rounded.
DEVICE float sigmoid(float x) { return ptx::reciprocal(1.f + ptx::power_of_two(x * -1.44269504f)); }

DEVICE float epilogue(const float (&parts)[2]) {
  const float gate = parts[0], up = parts[1];
{% set activation = problem.epilogue.activation %}
{% if activation == "silu" %}
  return gate * sigmoid(gate) * up;
{% elif activation == "gelu" %}
  return gate * fmaf(erff(gate * 0.70710678f), 0.5f, 0.5f) * up;
{% elif activation == "gelu_tanh" %}
  return gate * sigmoid(gate * fmaf(gate * gate, 0.07135482f, 1.59576912f)) * up;  // 1 + tanh(u) is 2 sigmoid(2 u)
{% elif activation == "clamped_swiglu" %}
  const float capped = gate > 7.f ? 7.f : gate;  // unlike fminf, these keep a NaN
  return capped * sigmoid(1.702f * capped) * ((up > 7.f ? 7.f : up < -7.f ? -7.f : up) + 1.f);
{% endif %}
}
