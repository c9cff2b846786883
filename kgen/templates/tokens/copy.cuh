{% include "tokens/given.cuh" %}

// Tokens that are operands already: asynchronous copies run STAGES - 1 laps ahead.
struct Tokens : GivenTokens {
  using GivenTokens::GivenTokens;

  DEVICE void start() {
#pragma unroll
    for (int lap = 0; lap < larger(STAGES - 1, 1); ++lap) copy(lap);
    fetch_scales();
    if constexpr (TOKENS_GROUPED)
#pragma unroll 1
      for (u32 i = threadIdx.x; i < rows * GROUPS; i += THREADS) {
        const int token = i / GROUPS, group = i % GROUPS;
        s.token_scales[token][group] = p.token_scales.group_value(*p.token_scales.group_word(first + token, group), group);
      }
  }

  DEVICE void copy(int lap) const {
    constexpr u32 ROW_CHUNKS = STAGE_BYTES / 16;
#pragma unroll 8
    for (u32 pass = 0; pass < ceil_div(TOKENS * ROW_CHUNKS, THREADS); ++pass) {
      const u32 i = pass * THREADS + threadIdx.x;
      const int token = i / ROW_CHUNKS, within = i % ROW_CHUNKS * 16, offset = lap * STAGE_BYTES + within;
      const int bytes = TOKEN_ROW_BYTES % STAGE_BYTES == 0 ? 16 : larger(smaller(TOKEN_ROW_BYTES - offset, 16), 0);
      if (token < rows && lap * STAGE_BLOCKS < BLOCKS)
        ptx::copy_async(&s.tokens[lap % STAGES][token][within], x + token * p.x_pitch + (bytes ? offset : 0), bytes);
    }
    ptx::commit_copies();
  }

  DEVICE void await(int lap) const {
    ptx::wait_for_copies<larger(STAGES - 2, 0)>();
    ptx::sync_block();  // this lap has landed, and every warp has left the stage that is refilled next
    if (STAGES > 1) copy(lap + STAGES - 1);
  }
};
