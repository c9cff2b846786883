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
  static DEVICE void feed_scales(const Params&, Shared&) {}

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

  // A step is one group. Its scales are copied word by word, which suits any strides:
  // first one for each token, then one for each run of columns.
  static DEVICE void feed_scales(const Params& p, Shared& s) {
    const int lane = threadIdx.x % 32;
    ptx::wait_for_inputs();
    Cursor<TOKEN_STAGES> at;
    for (Walk walk(p); walk.more(); walk.next()) {
      const Tile tile = walk.tile();
      const Strided token_scales = p.token_scales.from(tile.token);
      const Strided run_scales = p.w.scales.from(real_channel(tile.channel + lane % RUNS * RUN_COLUMNS) / SCALE_ROWS);
      // This loop must keep up with the tensor cores on 32 registers. The host keeps strides short enough.
      const int stride = token_scales.stride, last = (smaller(TOKENS, p.m - tile.token) - 1) * stride;
#pragma unroll 1
      for (int group = walk.first_step; group < walk.end_step; ++group, at.advance()) {
        u32* to = s.step_scales[at.stage] + lane;
        ptx::wait(s.token_ring.empty[at.stage], at.phase ^ 1);
        const u8* column = reinterpret_cast<const u8*>(token_scales.group_word(0, group));
        int offset = lane * stride;
        ptx::pin(offset);  // or every copy's offset would be hoisted, and spill
#pragma unroll
        for (int i = 0; i < TOKENS * TOKENS_GROUPED; i += 32, offset += 32 * stride)
          ptx::copy_word_async(to + i, column + u32(smaller(offset, last)));
        if (WEIGHTS_GROUPED && lane < RUNS) ptx::copy_word_async(to + TOKENS, run_scales.group_word(0, group));
        ptx::arrive_after_copies(s.token_ring.full[at.stage]);
      }
    }
  }

  DEVICE void read_factors(float (&factors)[2][RUNS], int tile, int group) const {
    const u32* words = s.step_scales[tokens.stage];
    const int row = first_row + 64 * tile + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float token = TOKENS_GROUPED ? p.token_scales.group_value(words[row + 8 * i], group) : 1.f;
#pragma unroll
      for (int run = 0; run < RUNS; ++run) factors[i][run] = token * group_scale(p, {words[TOKENS + run]}, group);
    }
  }

  // While this warpgroup promotes a partial sum, another has the tensor cores.
  DEVICE void run(Sums& sums, const Walk& walk) {
    Sum partial[COLUMNS / 2] = {};
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      await_step();
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile) {
        float factors[2][RUNS];
        pin_all(partial);
        ptx::wgmma_fence();
        multiply(partial, tile, false);
        ptx::wgmma_commit();
        read_factors(factors, tile, step);
        pin_all(factors);
        ptx::wgmma_wait<0>();
        pin_all(partial);
        if (tile == ROW_TILES - 1) {
          advance();
          release_previous();
        }
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i)
          sums[tile][i] = fmaf(partial[i], factors[i / 2 % 2][i / 4 * 8 / RUN_COLUMNS], sums[tile][i]);
      }
    }
  }
{% endif %}
};
