// A block's tokens and the scales that came with them. It is built before they may be read.
struct GivenTokens {
  const Params& p;
  Shared& s;
  const int first, rows;
  const u8* const x;
  Strided::Pending scale = {};

  DEVICE GivenTokens(const Params& p, Shared& s, int first, int rows)
      : p(p), s(s), first(first), rows(rows), x(p.x + first * p.x_pitch) {}

  DEVICE void fetch_tables() {}
  DEVICE void fetch_scales() {
    if (TOKENS_SCALED && threadIdx.x < TOKENS) scale = p.token_scales.fetch(first + smaller(threadIdx.x, rows - 1));
  }
  // Only the epilogue needs these, so the mainloop hides their latency.
  DEVICE void publish_scales() const {
    if (TOKENS_SCALED && threadIdx.x < TOKENS) s.token_scales[threadIdx.x][0] = scale.value();
  }
};
