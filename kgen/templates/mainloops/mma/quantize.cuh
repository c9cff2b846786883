{% include "mainloops/mma/staged.cuh" %}

// Float tokens: each block quantizes its own, which saves a launch.
struct Tokens : StagedTokens {
  static constexpr int TEAM = THREADS / TOKENS;
  Shared& s;
  const int token;
  const u8* const x;

  DEVICE Tokens(const Params& p, Shared& s, int first, int rows)
      : StagedTokens(s, rows), s(s), token(threadIdx.x / TEAM),
        x(p.x + (first + smaller(token, rows - 1)) * p.x_pitch) {}

  DEVICE void fetch_tables() {}
  DEVICE void start() {
    quantize_row<TEAM, STAGE_BYTES>(x, s.tokens[0][token], s.token_scales[token], 1, s.scratch);
  }
  DEVICE void await(int iteration) const {
    if (iteration == 0) ptx::sync_block();
  }
  DEVICE void publish_scales() const {}
};
