// Each instruction takes one half of a field here, as in the mainloop whose bits this kernel must give.
// So a lane holds 8 bytes from each half of a segment, of weights and of tokens alike.
static_assert(sizeof(Operand) == 2 && WEIGHTS_ALIGNED);

DEVICE int place_in_half() { return threadIdx.x % 2 * 16 + threadIdx.x % 4 / 2 * 8; }
DEVICE Chunk joined(u64 first, u64 second) { return {u32(first), u32(first >> 32), u32(second), u32(second >> 32)}; }

DEVICE Chunk from_both_halves(const u8* at, bool first_inside = true, bool second_inside = true) {
  return joined(first_inside ? *reinterpret_cast<const u64*>(at) : 0, second_inside ? *reinterpret_cast<const u64*>(at + 32) : 0);
}

// In place of the format's loader. Weights that the other mainloop can take are row-major.
struct RowWords {
  Chunk segments[SEGMENTS];

  static DEVICE const u8* lane_start(const u8* codes, int channel, int) {
    return codes + i64(channel) * WEIGHT_ROW_BYTES + place_in_half();
  }

  DEVICE void fetch(const u8* start, u32 block, int) {
    const auto half = [&](int byte) {
      const bool inside = WEIGHT_ROW_BYTES % BLOCK_BYTES == 0 || block * BLOCK_BYTES + byte + place_in_half() < WEIGHT_ROW_BYTES;
      return inside ? ptx::load_briefly(start + u64(block) * BLOCK_BYTES + byte) : 0;
    };
#pragma unroll
    for (int s = 0; s < SEGMENTS; ++s) {
      const u64 first = half(64 * s);
      segments[s] = joined(first, half(64 * s + 32));
    }
  }

  DEVICE u32 operand(const Decoder& decode, int field, int i, Group group) const {
    u32 words[SEGMENTS];
#pragma unroll
    for (int s = 0; s < SEGMENTS; ++s) words[s] = segments[s].words[i];
    return decode(words, field, group);
  }
};
