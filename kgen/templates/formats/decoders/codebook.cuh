{% include "formats/codebook.cuh" %}

// Decoder: nibbles in their natural order, as indices into a codebook. The two fields of a block
// interleave along K, which is harmless because the activations are expanded in the same way.
struct Decoder {
  static_assert(BITS == 4 && SAME<Operand, i8>, "it makes int8 of nibbles");
  Codebook codebook;
  DEVICE explicit Decoder(const Weights& w) : codebook(w.codebook) {}
  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
    return codebook.look_up(words[0], field);
  }
  static DEVICE float total(Accumulator acc) { return float(acc); }
};
