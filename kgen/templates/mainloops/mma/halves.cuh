// Each instruction takes one half of a field here, as in the mainloop whose bits this kernel must give.
static_assert(sizeof(Operand) == 2);

// A lane loads 16 bytes from one half of a segment, and trades 8 of them for 8 from the other half.
DEVICE void trade_halves(Chunk& chunk) {
  const bool upper = threadIdx.x & 2;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    u32 &first = chunk.words[i], &second = chunk.words[2 + i];
    const u32 received = ptx::shuffle(upper ? first : second, threadIdx.x % 32 ^ 2);
    first = upper ? received : first;
    second = upper ? second : received;
  }
}

// Where the 8 bytes that a lane then holds lie in each half of a field.
DEVICE int place_in_half() { return threadIdx.x % 2 * 16 + threadIdx.x % 4 / 2 * 8; }

DEVICE Chunk from_both_halves(const u8* at, bool first_inside = true, bool second_inside = true) {
  const u64 first = first_inside ? *reinterpret_cast<const u64*>(at) : 0;
  const u64 second = second_inside ? *reinterpret_cast<const u64*>(at + 32) : 0;
  return {u32(first), u32(first >> 32), u32(second), u32(second >> 32)};
}
