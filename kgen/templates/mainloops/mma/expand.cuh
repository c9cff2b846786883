{% include "mainloops/mma/given.cuh" %}

{% include "mainloops/mma/staged.cuh" %}

// Packed tokens: each block expands its own, which saves a launch.
struct Tokens : GivenTokens, StagedTokens {
  Codebook codebook;

  DEVICE Tokens(const Params& p, Shared& s, int first, int rows)
      : GivenTokens(p, s, first, rows), StagedTokens(s, rows) {}

  DEVICE void fetch_tables() { codebook = Codebook(p.w.token_codebook); }
  DEVICE void start() {
    fetch_scales();
    expand_rows<THREADS>(codebook, x, p.x_pitch, s.tokens[0][0], sizeof(s.tokens[0][0]), rows, threadIdx.x);
  }
  DEVICE void await(int iteration) const {
    if (iteration == 0) ptx::sync_block();
  }
};
