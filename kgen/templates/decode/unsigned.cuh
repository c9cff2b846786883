// Decoder: unsigned integers less their group's zero point, exactly, as 16-bit floats.
// Each half of a word holds PER_WORD fields. A code placed in the mantissa of a power of two is
// that power plus the code, so one lop3 and one addition convert a pair.
struct Decoder {
  static constexpr int MANTISSA = SAME<Operand, f16> ? 10 : 7;
  static constexpr u32 ONE = SAME<Operand, f16> ? 0x3C00 : 0x3F80;
  static constexpr u32 BOTH = 0x10001, MINUS = 0x8000;
  static constexpr int PER_WORD = 16 / BITS;
  static constexpr int AND_OR = (0xF0 & 0xCC) | 0xAA;

  DEVICE explicit Decoder(const Weights&) {}
  static DEVICE float total(Sum sum) { return sum; }

  // The power of two in whose mantissa this bit is worth 1.
  static DEVICE u32 power_for(int bit) { return ONE + ((MANTISSA - bit) << MANTISSA); }
  static DEVICE u32 add(u32 a, u32 b) { return ptx::fma2<Operand>(a, ONE * BOTH, b); }

{% if scheme.bits == 8 and layer.operand == "bf16" %}
  // Eight bits overflow the mantissa: the low seven make 128 + low, and the top one -128 or -256.
  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    const u32 codes = words[field / PER_WORD] >> field % PER_WORD * BITS;
    const u32 low = ptx::lop3<AND_OR>(codes, 0x7F * BOTH, power_for(0) * BOTH);
    const u32 top = ptx::lop3<(0x0F & 0xCC) | 0xAA>(codes, 0x80 * BOTH, (MINUS + power_for(0)) * BOTH);
    const float rest = float(128 - int(group.zero()));
    return add(add(low, top), ptx::pack<Operand>(rest, rest));
  }
{% else %}
  static DEVICE u32 convert(u32 codes, int bit, Group group) {
    const u32 raised = ptx::lop3<AND_OR>(codes, (((1 << BITS) - 1) << bit) * BOTH, power_for(bit) * BOTH);
    return add(raised, group.zero() * (BOTH << bit) + (MINUS + power_for(bit)) * BOTH);
  }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group group) const {
    if (field == SEGMENTS * PER_WORD) {  // at 3 bits, the words' spare top bits make a last field
      u32 codes = 0;
#pragma unroll
      for (int s = 0; s < SEGMENTS; ++s) codes |= words[s] >> (15 - s) & BOTH << s;
      return convert(codes, 0, group);
    }
    // Fields that fit in the mantissa together share one shift.
    const int start = field % PER_WORD * BITS, bit = start % (MANTISSA / BITS * BITS);
    return convert(words[field / PER_WORD] >> (start - bit), bit, group);
  }
{% endif %}
};
