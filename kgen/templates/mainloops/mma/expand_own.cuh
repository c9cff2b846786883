{% include "mainloops/mma/given.cuh" %}

// Packed tokens that each warp fetches with its weights, and expands in registers. That repeats work, but
// saves a small layer its trip through shared memory.
struct Tokens : GivenTokens {
  Codebook codebook;
  const u8* starts[OCTETS];
  Chunk nibbles[DEPTH][OCTETS];

  DEVICE Tokens(const Params& p, Shared& s, int first, int rows) : GivenTokens(p, s, first, rows) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      starts[octet] = x + lane_token(octet, rows) * p.x_pitch;
      ptx::pin_global(starts[octet]);
    }
  }

  DEVICE void fetch_tables() { codebook = Codebook(p.w.token_codebook); }
  DEVICE void start() { fetch_scales(); }
  DEVICE void await(int) const {}
  DEVICE void done_with(Turn, int) {}

  DEVICE void fetch(int slot, int block) {
    if (block >= BLOCKS) return;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const int offset = 64 * block + threadIdx.x % 4 * 16;
      if constexpr (K % BLOCK_K == 0) nibbles[slot][octet] = *reinterpret_cast<const Chunk*>(starts[octet] + offset);
      else nibbles[slot][octet] = load_chunk<ceil_div(K, 2)>(starts[octet], offset);
    }
  }
  DEVICE Chunk operands(Turn turn, int field, int octet) const {
    return expand_chunk(codebook, nibbles[turn.slot][octet], 4 * turn.block + threadIdx.x % 4, field);
  }
};
