// Decoder: signed 4-bit integers as e4m3. Each byte holds two fields, with 0, -1, 1, -2 ... -8 stored as 0 to 15.
// As e4m3, the bytes from 0 to 16 are that many times 2^-9. So an even nibble is twice its code already, and
// an odd one needs 1 more and a sign.
struct Decoder {
  static_assert(BITS == 4 && SAME<Operand, e4m3>, "it makes e4m3 of nibbles");
  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(float acc) { return acc * 256.f; }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
    const u32 nibbles = words[0] >> 4 * field;
    return (nibbles & 0x01010101) * 0x81 + (nibbles & 0x0F0F0F0F);
  }
};
