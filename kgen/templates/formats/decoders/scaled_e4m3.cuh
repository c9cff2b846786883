{% include "formats/e4m3_pair.cuh" %}

// Decoder: e4m3 times its group's power of two. Its exponent's bias is 6 more than that of E2M1, for which
// Group::UNIT is given.
struct Decoder {
  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(Accumulator acc) { return acc * (Group::UNIT / 64.f); }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    return ptx::fma2<Operand>(e4m3_pair(words, field), ptx::twice(group.pair(field % 2), field / 2), 0x80008000);
  }
};
