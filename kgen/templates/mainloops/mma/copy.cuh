{% include "mainloops/mma/given.cuh" %}

{% include "mainloops/mma/staged.cuh" %}

// Tokens that are operands already. In a ring, asynchronous copies run STAGES - 1 iterations ahead. Otherwise
// all but the first iteration's tokens arrive while that iteration is under way.
struct Tokens : GivenTokens, StagedTokens {
  static constexpr int ITERATION_BYTES = smaller(DEPTH * WARPS_K * FIELDS * 64, STAGE_BYTES);
  static constexpr int FIRST_BYTES = TOKENS * STAGE_BYTES > 8192 ? ITERATION_BYTES : STAGE_BYTES;

  DEVICE Tokens(const Params& p, Shared& s, int first, int rows)
      : GivenTokens(p, s, first, rows), StagedTokens(s, rows) {}

  DEVICE void start() {
#pragma unroll
    for (int iteration = 0; iteration < larger(STAGES - 1, 1); ++iteration)
      copy<0, STAGES == 1 ? FIRST_BYTES : STAGE_BYTES>(iteration);
    fetch_scales();
    if constexpr (TOKENS_GROUPED)
#pragma unroll 1
      for (u32 i = threadIdx.x; i < rows * GROUPS; i += THREADS) {
        const int token = i / GROUPS, group = i % GROUPS;
        const u32 word = *p.token_scales.group_word(first + token, group);
        s.token_scales[token][group] = p.token_scales.group_value(word, group);
      }
  }

  // Bytes FROM to END of each row of a stage.
  template <int FROM, int END> DEVICE void copy(int iteration) const {
    constexpr u32 ROW_CHUNKS = (END - FROM) / 16;
    constexpr int WHOLE = TOKEN_ROW_BYTES / 16 * 16;
    u32 thread = threadIdx.x;
    if (STAGES > 1 || FROM > 0) ptx::pin(thread);  // or every copy's addresses would be held in registers
#pragma unroll 8
    for (u32 pass = 0; pass < ceil_div(TOKENS * ROW_CHUNKS, THREADS); ++pass) {
      const u32 i = pass * THREADS + thread;
{% if spec.slices %}
      constexpr bool FULL = TOKEN_ROW_BYTES % STAGE_BYTES == 0 && ROUNDS * WARPS_K == BLOCKS;
      const int token = i / ROW_CHUNKS, within = FROM + i % ROW_CHUNKS * 16, offset = byte_along_k(iteration * STAGE_BYTES + within);
      if (token >= rows || iteration * STAGE_BLOCKS >= ROUNDS * WARPS_K) continue;
{% else %}
      const int token = i / ROW_CHUNKS, within = FROM + i % ROW_CHUNKS * 16, offset = iteration * STAGE_BYTES + within;
      if (token >= rows || iteration * STAGE_BLOCKS >= BLOCKS) continue;
{% endif %}
      u8* to = &s.tokens[iteration % STAGES][token][within];
      if ({{ "FULL" if spec.slices else "TOKEN_ROW_BYTES % STAGE_BYTES == 0" }} || offset < WHOLE) ptx::copy_async(to, x + token * p.x_pitch + offset);
      else if (offset >= TOKEN_ROW_BYTES) *reinterpret_cast<Chunk*>(to) = {};
    }
    const int tail = {{ "byte_as_staged(WHOLE)" if spec.slices else "WHOLE" }} - iteration * STAGE_BYTES;  // a short last chunk, which no copy may read past
    if (WHOLE < TOKEN_ROW_BYTES && FROM <= tail && tail < END && thread < rows)
      *reinterpret_cast<Chunk*>(&s.tokens[iteration % STAGES][thread][tail]) =
          gather_chunk<TOKEN_ROW_BYTES>(x + thread * p.x_pitch, WHOLE);
    ptx::commit_copies();
  }

  DEVICE void await(int iteration) const {
    if (STAGES == 1 && iteration > (FIRST_BYTES < STAGE_BYTES)) return;
    ptx::wait_for_copies<larger(STAGES - 2, 0)>();
    ptx::sync_block();  // this iteration has landed, and every warp has left the stage that is refilled next
    if constexpr (STAGES > 1) copy<0, STAGE_BYTES>(iteration + STAGES - 1);
    else if constexpr (FIRST_BYTES < STAGE_BYTES) {
      if (iteration == 0) copy<FIRST_BYTES, STAGE_BYTES>(0);
    }
  }
};
