// The shared-memory mainloop, for weights that need no decoding: tokens are operand A, weights operand B.
// That way round, a thread's sums belong to two tokens a tile, and need only their two scales.
static_assert(STEP_BYTES == 128 && STAGE_SLABS == 1);

struct Mainloop {
  const Params& p;
  Shared& s;
  const int first_row;  // of this warpgroup
  Cursor<WEIGHT_STAGES> weights;
  Cursor<TOKEN_STAGES> tokens;

  DEVICE Mainloop(const Params& p, Shared& s, int warp) : p(p), s(s), first_row(warp / 4 * ROW_TILES * 64) {}

  DEVICE void await_step() const {
    ptx::wait(s.weight_ring.full[weights.stage], weights.phase);
    ptx::wait(s.token_ring.full[tokens.stage], tokens.phase);
  }
  DEVICE void advance() {
    weights.advance();
    tokens.advance();
  }
  DEVICE void release_previous() const {
    release(s.weight_ring.empty[weights.previous()]);
    release<PAIR>(s.token_ring.empty[tokens.previous()]);
  }

  DEVICE void multiply(Sum (&sums)[COLUMNS / 2], int tile, bool accumulate) const {
    const u64 a = descriptor(s.tokens[tokens.stage][0] + (first_row + 64 * tile) * 128);
    const u64 b = descriptor(s.weights[weights.stage]);
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::wgmma<Operand>(sums, a + 2 * i, b + 2 * i, accumulate || i > 0);
  }

{% if not layer.group_k %}
  DEVICE void run(Sums& sums, const Walk& walk) {
    pin_all(sums);
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      await_step();
      ptx::wgmma_fence();
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile) multiply(sums[tile], tile, true);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > walk.first_step) release_previous();
      advance();
    }
    ptx::wgmma_wait<0>();
    pin_all(sums);
    release_previous();
  }
{% else %}
  static constexpr int RUN_COLUMNS = {{ spec.run_columns }};  // never straddle two weight scales
  static constexpr int RUNS = COLUMNS / RUN_COLUMNS;

  // One step's scales. They are fetched a step ahead, straight from global memory.
  struct Scales {
    u32 tokens[ROW_TILES][2];
    Group weights[RUNS];
  };

  DEVICE Scales fetch_scales(Tile tile, int group) const {
    const int first_token = tile.token + first_row + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    Scales scales = {};
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES * TOKENS_GROUPED; ++i)
      scales.tokens[i / 2][i % 2] = p.token_scales.fetch_group(smaller(first_token + i / 2 * 64 + i % 2 * 8, p.m - 1), group);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) scales.weights[run] = fetch_group(p, real_channel(tile.channel + run * RUN_COLUMNS), group);
    return scales;
  }

  // A step is one group. While this warpgroup promotes its sum, another has the tensor cores.
  DEVICE void run(Sums& sums, const Walk& walk) {
    const Tile corner = walk.tile();
    Scales next = fetch_scales(corner, walk.first_step);
    Sum partial[COLUMNS / 2] = {};
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      float factors[ROW_TILES][2][RUNS];
      await_step();
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile) {
        pin_all(partial);
        ptx::wgmma_fence();
        multiply(partial, tile, false);
        ptx::wgmma_commit();
        if (tile == 0) {
          combine(factors, next, step);
          next = fetch_scales(corner, smaller(step + 1, GROUPS - 1));
        }
        ptx::wgmma_wait<0>();
        pin_all(partial);
        if (tile == ROW_TILES - 1) {
          advance();
          release_previous();
        }
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i)
          sums[tile][i] = fmaf(partial[i], factors[tile][i / 2 % 2][i / 4 * 8 / RUN_COLUMNS], sums[tile][i]);
      }
    }
  }

  DEVICE void combine(float (&factors)[ROW_TILES][2][RUNS], const Scales& scales, int group) const {
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      const float token = TOKENS_GROUPED ? p.token_scales.group_value(scales.tokens[i / 2][i % 2], group) : 1.f;
#pragma unroll
      for (int run = 0; run < RUNS; ++run) factors[i / 2][i % 2][run] = token * group_scale(p, scales.weights[run], group);
    }
  }
{% endif %}
};
