// Scale rule: a power of two for each 32 weights, against e4m3 tokens. A block's largest scales its MMA result,
// and the decoder moves each group's exponents to make up the difference.
struct Group {
  u32 word;  // the top half of a float32, over four lifts of four bits

  DEVICE float scale() const { return ptx::as_float(word & 0xFFFF0000); }
  // 11 for the block's largest scale, and one less for each halving.
  DEVICE u32 lift(int field) const { return word >> 8 * field & 15; }
};
DEVICE Group in_half(Group group, int half) { return {group.word >> 4 * half}; }

{% include "formats/scales/float_scale.cuh" %}
