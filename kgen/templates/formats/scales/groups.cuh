// Scale rule: a float scale for each group of a weight row, and for integers a zero point.
{% if not scheme.zero_points %}
struct Group {
  u32 word;
  DEVICE float scale() const { return ptx::as_float(word); }
  DEVICE float scale_to_round() const { return scale(); }
};
{% elif problem.format.scale_bits == 16 %}
struct Group {
  u32 word;  // a 16-bit scale leaves the low byte of its float32 free
  DEVICE float scale() const { return ptx::as_float(word & ~0xFFu); }
  DEVICE float scale_to_round() const { return ptx::as_float(word); }
  DEVICE u32 zero_twice() const { return ptx::prmt(word, 0, 0x4040); }
};
{% else %}
struct alignas(8) Group {
  u32 words[2];
  DEVICE float scale() const { return ptx::as_float(words[0]); }
  DEVICE float scale_to_round() const { return scale(); }
  DEVICE u32 zero_twice() const { return ptx::prmt(words[1], 0, 0x1010); }
};
{% endif %}

// A mainloop scales either a group's MMA result or its decoded weights.
DEVICE float group_scale(const Weights&, Group group, int) { return group.scale(); }
DEVICE u32 scale_operand(u32 operand, Group group) {
  const float scale = group.scale_to_round();
  return ptx::fma2<Operand>(operand, ptx::pack<Operand>(scale, scale), 0x80008000);
}

{% include "formats/scales/by_group.cuh" %}
