// Float tokens: each block quantizes its own, which saves a launch.
struct Tokens {
  DEVICE Tokens(const Params& p, Shared& s, int first, int rows) {
    constexpr int TEAM = THREADS / TOKENS;
    const int token = threadIdx.x / TEAM;
    quantize_row<TEAM, STAGE_BYTES>(p.x + (first + smaller(token, rows - 1)) * p.x_pitch, s.tokens[0][token],
                                    s.token_scales[token], 1, s.scratch);
  }
  DEVICE void await(int) const { ptx::sync_block(); }
  DEVICE void publish_scales() const {}
};
