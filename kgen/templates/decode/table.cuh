{% include "codebook.cuh" %}

// Decoder: indices into any 16 floats. Byte f of a word holds the two codes of field f. The levels' low and
// high bytes are looked up apart, two fields at a time.
struct Decoder {
  Codebook low, high;

  DEVICE explicit Decoder(const Weights& w) : low(bytes_of_levels(w, 0x6420)), high(bytes_of_levels(w, 0x7531)) {}
  static DEVICE float total(Sum sum) { return sum; }

  static DEVICE Chunk bytes_of_levels(const Weights& w, u32 selector) {
    Chunk bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Chunk four = reinterpret_cast<const Chunk*>(w.codebook)[i + ptx::opaque_zero()];
      const auto rounded = [&](int at) {
        return ptx::pack<Operand>(ptx::as_float(four.words[at]), ptx::as_float(four.words[at + 1]));
      };
      bytes.words[i] = ptx::prmt(rounded(0), rounded(2), selector);
    }
    return bytes;
  }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
    const u32 interleave = field % 2 ? 0x7362 : 0x5140;
    return ptx::prmt(low.look_up(words[0], field / 2), high.look_up(words[0], field / 2), interleave);
  }
};
