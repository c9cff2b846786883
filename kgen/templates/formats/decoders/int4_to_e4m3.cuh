// Decoder: signed 4-bit integers times their group's scale, rounded to e4m3. Each half of a word has one field's nibbles.
// They index two tables of eight bytes, whose second halves are negative. Where a selector's top bit is set, prmt
// spreads the chosen byte's sign instead. So one look-up gives the value, and the other gives 0 or undoes a complement.
struct Decoder {
  static_assert(BITS == 4 && SAME<Operand, e4m3>, "it makes e4m3 of nibbles");
  static constexpr float UNIT = 512.f;  // a scale is below 2^14, and 8 of them must fit e4m3

  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(float acc) { return acc * UNIT; }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    const auto times = [&](int code) { return group.scale() * (code / UNIT); };
    const u32 low = ptx::pack<e4m3>(times(1), times(3));
    const u32 odd = ptx::prmt(low, ptx::pack<e4m3>(times(5), times(7)), 0x5410);
    const u32 even = ptx::prmt(low, 0, 0x0010) + 0x18100808;  // 2, 6, 4 and 8 differ from those only in exponent
    const auto selectors = [&](u32 nibbles) { return field ? ptx::high_half(nibbles) : nibbles; };
    return ptx::prmt(odd, odd | 0x80808080, selectors(words[0])) ^
           ptx::prmt(even & 0x00FFFFFF, 0x7F7F7F7F - even, selectors(words[0] ^ 0x88888888));
  }
};
