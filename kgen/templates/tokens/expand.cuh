{% include "tokens/scales.cuh" %}

// Packed tokens: each block expands its own, which saves a launch.
struct Tokens : GivenScales {
  DEVICE Tokens(const Params& p, Shared& s, int first, int rows) : GivenScales(p, s, first, rows) {
    expand_rows<THREADS>(Codebook(p.w.token_codebook), p.x + first * p.x_pitch, p.x_pitch, s.tokens[0][0],
                         sizeof(s.tokens[0][0]), rows, threadIdx.x);
  }
  DEVICE void await(int) const { ptx::sync_block(); }
};
