// Decoder: -1 or 1. Bit f of each half of a word is field f's, and a shift makes it the sign.
struct Decoder {
  static_assert(BITS == 1 && sizeof(Operand) == 2, "it makes 16-bit floats of bits");
  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(Accumulator acc) { return acc; }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
    constexpr u32 MINUS_ONES = SAME<Operand, f16> ? 0xBC00BC00 : 0xBF80BF80;
    return ptx::lop3<(0xF0 & 0xCC) ^ 0xAA>(words[0] << (15 - field), 0x80008000, MINUS_ONES);
  }
};
