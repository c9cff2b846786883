// A mainloop scales either a group's MMA result or its decoded weights.
DEVICE float group_scale(const Weights&, Group group, int) { return group.scale(); }
{% if not activations.quantized %}
DEVICE u32 scale_operand(u32 operand, Group group) {
  const float scale = group.scale_to_round();
  return ptx::fma2<Operand>(operand, ptx::pack<Operand>(scale, scale), 0x80008000);
}
{% endif %}

{% include "formats/scales/by_group.cuh" %}
