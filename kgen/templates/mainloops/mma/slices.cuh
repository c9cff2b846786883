// Here each warp along K takes one slice, rather than a block in turn.
static_assert(SLICES == WARPS_K);
constexpr int OPERAND_BLOCK_BYTES = FIELDS * 64;

// Past the end of its slice, a warp has no block.
DEVICE int block_of(int round, int warp_k) { return round < ROUNDS ? warp_k * ROUNDS + round : BLOCKS; }

// Copied tokens are still staged round by round. These map a token's bytes from that order to K's, and back.
DEVICE int byte_along_k(u32 staged) {
  const u32 turn = staged / OPERAND_BLOCK_BYTES;
  return block_of(turn / WARPS_K, turn % WARPS_K) * OPERAND_BLOCK_BYTES + staged % OPERAND_BLOCK_BYTES;
}
DEVICE int byte_as_staged(u32 byte) {
  const u32 block = byte / OPERAND_BLOCK_BYTES;
  return (block % ROUNDS * WARPS_K + block / ROUNDS) * OPERAND_BLOCK_BYTES + byte % OPERAND_BLOCK_BYTES;
}
