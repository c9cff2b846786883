// Scale rule: a scale and a zero point for each group of a weight row, stored as [GROUPS][GROUP_PITCH].
// A power of two for each row is left to the epilogue, so that scaled weights stay within fp16's range.
constexpr int GROUP_PITCH = ceil_div(N, 4) * 4;

{% if layer.format.scale_bits == 16 %}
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

DEVICE Group fetch_group(const Params& p, int channel, u32 group) {
  return (reinterpret_cast<const Group*>(p.w.groups) + channel)[u64(group) * GROUP_PITCH];
}
// A mainloop scales either a group's partial sum or its decoded weights.
DEVICE float group_scale(const Params&, Group group, int) { return group.scale(); }
DEVICE u32 scale_operand(u32 operand, Group group) {
  const float scale = group.scale_to_round();
  return ptx::fma2<Operand>(operand, ptx::pack<Operand>(scale, scale), 0x80008000);
}

struct Finish {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) { return channel; }
  DEVICE explicit Finish(const Params&) {}
  DEVICE float operator()(float sum, float, float channel) const { return sum * channel; }
};
