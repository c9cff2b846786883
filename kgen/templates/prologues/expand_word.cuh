// One field's four int8 operands from the eight nibbles at `k`, in the order in which weights decode.
DEVICE u32 expand_word(const Codebook& codebook, u32 nibbles, int k, int field) {
  u32 values = codebook.look_up(nibbles, field);
  const int left = K - (k + 4 * field);  // no code need stand for zero
  if (K % 128 != 0 && left < 4) values &= (1u << 8 * larger(left, 0)) - 1;
  return values;
}
