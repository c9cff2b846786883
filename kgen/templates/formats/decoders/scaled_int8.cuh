// Decoder: integers less their zero point, times their group's scale, rounded to int8. Field f is at bit f * BITS
// of each byte, and a scale counts 2^-BITS of int8's step. One multiply-add makes two weights, in 256ths of a step.
struct Decoder {
  static_assert(8 % BITS == 0 && BITS < 8 && SEGMENTS == 1 && SAME<Operand, i8>,
                "codes must fill the bytes of one segment");
  static constexpr u32 BOTH = 0x10001;
  // Half a step, and a little more or less: ties then go up and down by turns, which leaves no bias, and what the
  // upper half of a word lends to a negative lower half never shows.
  static constexpr u32 ROUNDING = 0x00780088;

  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(int acc) { return float(acc) * (1 << BITS); }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    const u32 scale = ptx::round_to_int(group.scale());
    const u32 zeros = {{ "BOTH << (BITS - 1)" if weights.format.symmetric else "group.zero_twice()" }};
    const u32 offsets = ROUNDING - zeros * (scale << (8 - BITS));
    const u32 mask = (((1 << BITS) - 1) << field * BITS) * BOTH, factor = scale << (8 - BITS - field * BITS);
    const u32 even = (words[0] & mask) * factor + offsets, odd = (words[0] >> 8 & mask) * factor + offsets;
    return ptx::prmt(even, odd, 0x7351);
  }
};
