// Sixteen int8 values in four registers.
struct Codebook {
  Chunk table;

  DEVICE explicit Codebook(const i8* entries) : table(*reinterpret_cast<const Chunk*>(entries)) {}

  // The values of a word's four low (half 0) or four high (half 1) nibbles. prmt indexes eight
  // bytes, so both halves of the table are read, and each nibble's top bit then chooses.
  DEVICE u32 look_up(u32 nibbles, int half) const {
    const u32 index = (nibbles & 0x77777777) >> 16 * half;
    const u32 choice = ptx::lop3<(0xF0 & 0xCC) | 0xAA>(nibbles >> 1, 0x44444444, 0x32103210) >> 16 * half;
    const u32 lower = ptx::prmt(table.words[0], table.words[1], index);
    const u32 upper = ptx::prmt(table.words[2], table.words[3], index);
    return ptx::prmt(lower, upper, choice);
  }
};
