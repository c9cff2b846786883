// Two e4m3 codes as 16-bit floats. Each half of a word holds two fields. A code's sign is spread over its half,
// and the rest goes across the foot of the exponent: that is its value times 2^-8 in f16, and 2^-120 in bf16.
DEVICE u32 e4m3_pair(const u32 (&words)[SEGMENTS], int field) {
  static_assert(BITS == 8 && sizeof(Operand) == 2, "it makes 16-bit floats of bytes");
  constexpr int SHIFT = SAME<Operand, f16> ? 7 : 4;
  const u32 extended = ptx::prmt(words[field / 2], 0, field % 2 ? 0xB391 : 0xA280);
  return extended << SHIFT & (0x8000 + (0x7F << SHIFT)) * 0x10001u;
}
