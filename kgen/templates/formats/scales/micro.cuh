// Scale rule: a one-byte scale for each 16 or 32 weights. A Group holds a whole block's, a byte for each
// field. Its product with a 4-bit float is exact, so the decoder applies it and nothing is promoted.
// pair(odd) is what to multiply the even or the odd fields' subnormal operands by, to count them in UNITs.
{% if problem.format.group_size == 32 %}
// These are UE8M0 exponents, moved up so that a row's largest is 254.
struct Group {
  static constexpr float UNIT = 0.5f;
  u32 word;

  DEVICE u32 pair(int odd) const {
    const u32 powers = (odd ? word >> 1 : word << 7) & 0x7F807F80;
    if constexpr (SAME<Operand, bf16>) return powers;
    return ptx::pack<f16>(ptx::as_float(powers << 16) * 0x1p-112f, ptx::as_float(powers & ~0xFFFFu) * 0x1p-112f);
  }
};
{% else %}
// These are e4m3, with a word for each half of the fields.
struct alignas(8) Group {
  static constexpr float UNIT = 256.f;
  u32 word, second_half;

  DEVICE u32 pair(int odd) const {
    constexpr u32 MINUS_ZERO = 0x80008000, F16_2_TO_14 = 0x74007400, BF16_2_TO_119 = 0x7B007B00;
    if constexpr (SAME<Operand, f16>)
      return ptx::fma2<f16>((odd ? word >> 1 : word << 7) & 0x3F803F80, F16_2_TO_14, MINUS_ZERO);
    const u32 halved = ptx::fma2<bf16>((odd ? word >> 4 : word << 4) & 0x07F007F0, BF16_2_TO_119, MINUS_ZERO);
    return ptx::fma2<bf16>(halved, BF16_2_TO_119, MINUS_ZERO);
  }
};
DEVICE Group in_half(Group group, int half) { return {half ? group.second_half : group.word}; }
{% endif %}

DEVICE float group_scale(const Weights&, Group, int) { return 1.f; }
DEVICE u32 scale_operand(u32 operand, Group) { return operand; }

{% include "formats/scales/by_group.cuh" %}
