// The scales that came with the tokens, on their way to shared memory.
struct GivenScales {
  Shared& s;
  Strided::Pending scale = {};

  DEVICE GivenScales(const Params& p, Shared& s, int first, int rows) : s(s) {
    if (TOKENS_SCALED) scale = p.token_scales.fetch(first + smaller(threadIdx.x, rows - 1));
  }
  // Only the epilogue needs these, so the mainloop hides their latency.
  DEVICE void publish_scales() const {
    if (TOKENS_SCALED && threadIdx.x < TOKENS) s.token_scales[threadIdx.x][0] = scale.value();
  }
};
