{% include "formats/e4m3_pair.cuh" %}

// Decoder: e4m3 as 16-bit floats, exactly, in units of 256.
struct Decoder {
  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(Accumulator acc) { return acc * 256.f; }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
    constexpr u32 MINUS_ZERO = 0x80008000, BF16_2_TO_112 = 0x77807780;
    const u32 pair = e4m3_pair(words, field);
    return SAME<Operand, f16> ? pair : ptx::fma2<bf16>(pair, BF16_2_TO_112, MINUS_ZERO);
  }
};
