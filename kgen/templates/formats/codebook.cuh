// Sixteen bytes in four registers.
struct Codebook {
  Chunk table;

  DEVICE explicit Codebook(Chunk table = {}) : table(table) {}
  // If ptxas saw that all lanes hold the same table, it would copy it from a uniform register for each prmt.
  DEVICE explicit Codebook(const i8* entries)
      : table(reinterpret_cast<const Chunk*>(entries)[ptx::opaque_zero()]) {}

  // The values of a word's four low (half 0) or four high (half 1) nibbles. prmt indexes eight
  // bytes, so both halves of the table are read, and each nibble's top bit then chooses.
  DEVICE u32 look_up(u32 nibbles, int half) const {
    u32 index = ptx::lop3<0xF0 & 0xCC>(nibbles, 0x77777777, 0);
    u32 choice = ((nibbles - index) >> 1) + 0x32103210;
    if (half) index = ptx::high_half(index), choice = ptx::high_half(choice);
    const u32 lower = ptx::prmt(table.words[0], table.words[1], index);
    const u32 upper = ptx::prmt(table.words[2], table.words[3], index);
    return ptx::prmt(lower, upper, choice);
  }
};
