// Decoder: 4-bit floats as e4m3, times 2^(lift - 5), which leaves them all normal. The low three bits of a word's
// nibbles select the magnitudes: four nibbles for each field. A byte's bits 7 and 3 are its signs in the two fields.
struct Decoder {
  static_assert(BITS == 4 && SAME<Operand, e4m3>, "it makes e4m3 of nibbles");
  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(float acc) { return acc * (1.f / 64.f); }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    const u32 lower = group.lift(field) * 0x08080800 + 0x14100800;  // 0, 0.5, 1 and 1.5
    const u32 upper = group.lift(field) * 0x08080808 + 0x24201C18;  // 2, 3, 4 and 6
    const u32 selectors = ptx::lop3<0xF0 & 0xCC>(words[0], 0x77777777, 0);
    const u32 magnitudes = ptx::prmt(lower, upper, field ? ptx::high_half(selectors) : selectors);
    return ptx::lop3<(0xF0 & 0xCC) | 0xAA>(words[0] << 4 * field, 0x80808080, magnitudes);
  }
};
