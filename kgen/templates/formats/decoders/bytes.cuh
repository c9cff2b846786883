// Decoder: 8-bit weights are stored as the tensor cores take them.
struct Decoder {
  static_assert(BITS == 8 * sizeof(Operand), "weights must be as wide as operands");
  DEVICE explicit Decoder(const Weights&) {}
  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const { return words[field]; }
  static DEVICE float total(Accumulator acc) { return float(acc); }
};
