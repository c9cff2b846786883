// Reads operands that wait in shared memory.
struct StagedTokens {
  const u8* starts[OCTETS];

  DEVICE StagedTokens(const Shared& s, int rows) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      starts[octet] = s.tokens[0][lane_token(octet, rows)] + {{ "place_in_half()" if spec.by_halves else "threadIdx.x % 4 * 16" }};
  }
  DEVICE void fetch(int, int) {}
  DEVICE void done_with(Turn, int) {}
  DEVICE Chunk operands(Turn turn, int field, int octet) const {
{% if spec.slices and not spec.fused %}
    const int within_stage = ((STAGES == 1) * turn.iteration * DEPTH + turn.slot) * WARPS_K + turn.warp_k;
{% else %}
    const int within_stage = STAGES == 1 ? turn.block : turn.slot * WARPS_K + turn.warp_k;
{% endif %}
    const int offset = turn.iteration % STAGES * sizeof(Shared::tokens[0]) + within_stage * FIELDS * 64;
    return {{ "from_both_halves" if spec.by_halves else "*reinterpret_cast<const Chunk*>" }}(starts[octet] + offset + 64 * field);
  }
};
