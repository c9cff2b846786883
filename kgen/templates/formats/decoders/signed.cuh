// Decoder: signed integers, stored with 2^(BITS - 1) added. Field f is at bit f * BITS of each byte.
// A code goes to the top of its byte, where it needs no sign extension, and the accumulator is shifted back.
struct Decoder {
  static_assert(8 % BITS == 0 && SEGMENTS == 1 && SAME<Operand, i8>, "codes must fill the bytes of one segment");
  static constexpr int SPARE = 8 - BITS;
  DEVICE explicit Decoder(const Weights&) {}
  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
    constexpr u32 TOP_BITS = (0xFF << SPARE & 0xFF) * 0x01010101u;
    return ptx::lop3<(0xF0 & 0xCC) ^ 0xAA>(words[0] << (SPARE - field * BITS), TOP_BITS, 0x80808080);
  }
  static DEVICE float total(int acc) { return float(acc >> SPARE); }
  static DEVICE float total(float acc) { return acc * (1.f / (1 << SPARE)); }
};
