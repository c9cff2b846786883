// Decoder: unsigned integers less their group's zero point, as int8. Field f is at bit f * BITS of each byte.
// With 128 added, no byte borrows from the next, and flipping the top bit takes the 128 away again.
struct Decoder {
  static_assert(8 % BITS == 0 && BITS < 8 && SEGMENTS == 1 && SAME<Operand, i8>,
                "codes must fill the bytes of one segment");
  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(float acc) { return acc; }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    const u32 codes = words[0] >> field * BITS & ((1 << BITS) - 1) * 0x01010101u;
    return (codes + (0x80808080 - group.zero_twice() * 0x101)) ^ 0x80808080;
  }
};
