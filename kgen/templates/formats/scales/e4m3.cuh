// Scale rule: an e4m3 scale for each 16 weights, with a word for each half of the fields.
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

{% include "formats/scales/micro.cuh" %}
