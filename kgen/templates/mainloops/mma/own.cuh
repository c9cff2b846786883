{% include "mainloops/mma/given.cuh" %}

// Tokens that each warp loads straight into registers, a few fields ahead. With none in shared memory, narrow
// blocks fit side by side on an SM, and share their tokens through L1.
struct Tokens : GivenTokens {
  static constexpr int AHEAD = smaller(FIELDS, 4);
  static_assert(TOKEN_ROW_BYTES % 16 == 0);
  const u8* starts[OCTETS];
  Chunk held[AHEAD][OCTETS];

  DEVICE Tokens(const Params& p, Shared& s, int first, int rows) : GivenTokens(p, s, first, rows) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      starts[octet] = x + lane_token(octet, rows) * p.x_pitch + {{ "place_in_half()" if spec.by_halves else "threadIdx.x % 4 * 16" }};
      ptx::pin_global(starts[octet]);
    }
  }

  DEVICE void load(u32 block, int field) {
    if (block >= BLOCKS) return;
{% if spec.by_halves %}
    const int start = (block * FIELDS + field) * 64;
    const int left = K % BLOCK_K == 0 ? 64 : TOKEN_ROW_BYTES - start - place_in_half();
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      held[field % AHEAD][octet] = from_both_halves(starts[octet] + start, left > 0, left > 32);
{% else %}
    const bool inside = K % BLOCK_K == 0 || (block * FIELDS + field) * 64 + threadIdx.x % 4 * 16 < TOKEN_ROW_BYTES;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const u8* at = starts[octet] + u64(block) * (FIELDS * 64) + field * 64;
      held[field % AHEAD][octet] = inside ? *reinterpret_cast<const Chunk*>(at) : Chunk{};
    }
{% endif %}
  }

  DEVICE void start() {
#pragma unroll
    for (int field = 0; field < AHEAD; ++field) load(threadIdx.x / 32 % WARPS_K{{ " * ROUNDS" if spec.slices else "" }}, field);
  }
  DEVICE void await(int) const {}
  DEVICE void fetch(int, int) {}
  DEVICE Chunk operands(Turn, int field, int octet) const { return held[field % AHEAD][octet]; }
  DEVICE void done_with(Turn turn, int field) {
    const int next = field + AHEAD;
    if (ROUNDS > 1 || next < FIELDS) load(turn.block + next / FIELDS{{ "" if spec.slices else " * WARPS_K" }}, next % FIELDS);
  }
};
