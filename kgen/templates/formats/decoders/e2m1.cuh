// Decoder: 4-bit floats, stored with the sign last. Each half of a word holds four fields.
// One product copies a code to two places: its sign to the top of a 16-bit float, and the rest across the
// foot of the exponent. That is the right value times a tiny power of two, which the scale makes up for.
struct Decoder {
  static_assert(BITS == 4 && sizeof(Operand) == 2, "it makes 16-bit floats of nibbles");
  static constexpr int MANTISSA = SAME<Operand, f16> ? 10 : 7;
  static constexpr u32 BOTH = 0x10001, MINUS = 0x8000;

  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(Accumulator acc) { return acc * Group::UNIT; }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    const int bit = field % 2 * 4;
    const u32 codes = words[0] >> field / 2 * 8 & (0xF << bit) * BOTH;
    const u32 copies = codes * ((MINUS + (1 << (MANTISSA - 2))) >> bit);
    const u32 scale = ptx::twice(group.pair(field % 2), field / 2);
    return ptx::fma2<Operand>(copies & (MINUS + (7 << (MANTISSA - 1))) * BOTH, scale, MINUS * BOTH);
  }
};
