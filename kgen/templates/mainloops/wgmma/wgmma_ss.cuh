{% if problem.group_k %}
{% include "mainloops/wgmma/step_scales.cuh" %}

{% endif %}
// The shared-memory mainloop, for weights that need no decoding: tokens are operand A, weights operand B.
// That way round, a thread's accumulators belong to two tokens a tile, and need only their two scales.
// Tokens stay in shared memory: from registers, FP8 prefill is 5% slower.
static_assert(STEP_BYTES == 128 && STAGE_ATOMS == 1 && WEIGHT_STAGES == TOKEN_STAGES);

struct Mainloop {
  Shared& s;
  const int first_row;  // of this warpgroup
  TokenReader ring;

  DEVICE Mainloop(const Params&, Shared& s, int warp) : s(s), first_row(warp / 4 * ROW_TILES * 64), ring(s) {}

  DEVICE void multiply(MmaResult (&acc)[COLUMNS / 2], int tile, bool accumulate) const {
    const u64 a = descriptor(s.tokens[0][0] + first_row * 128) + u32(ring.stage * sizeof(s.tokens[0]) / 16);
    const u64 b = descriptor(s.weights) + u32(ring.stage * sizeof(s.weights[0]) / 16);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::wgmma<Operand>(acc, a + tile * 64 * 128 / 16 + 2 * i, b + 2 * i, accumulate || i > 0);
  }

  // An expert's last tile may have no tokens for this warpgroup, which then leaves the tensor cores to the others.
  DEVICE bool sat_out(const Walk& walk, Tile corner) {
    if (!Schedule::RAGGED || WARPGROUPS == 1 || corner.token + first_row < corner.end) return false;
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      ring.await();
      ring.next();
      ring.release_last();
    }
    return true;
  }

{% if not problem.group_k %}
  static DEVICE void produce_scales(const Params&, Shared&) {}

  DEVICE void run(Accumulators& acc, const Walk& walk, Tile corner) {
    if (sat_out(walk, corner)) return;
    pin_all(acc);
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      ring.await();
      ptx::wgmma_fence();
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile) multiply(acc[tile], tile, true);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      ring.release_last();
      ring.next();
    }
    ptx::wgmma_wait<0>();
    ring.release_last();
    pin_all(acc);
  }
{% else %}
  static DEVICE void produce_scales(const Params& p, Shared& s) { produce_step_scales(p, s); }

  DEVICE void read_factors(float (&factors)[2][RUNS], int tile, int first) const {
    const float* scales = s.step_scales[ring.stage];
    const int row = first + first_row + 64 * tile + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
        factors[i][run] = (TOKENS_GROUPED ? scales[row + 8 * i] : 1.f) *
                          (WEIGHTS_GROUPED ? scales[FIRST_RUN + run] : 1.f);
  }

  // A step is one group. While this warpgroup promotes an MMA result, another has the tensor cores.
  DEVICE void run(Accumulators& acc, const Walk& walk, Tile corner) {
    if (sat_out(walk, corner)) return;
    const int first = first_scale(corner);
    MmaResult partial[COLUMNS / 2] = {};
#pragma unroll 4  // so that the next step's barrier is tested during the promotion
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      ring.await();
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile) {
        float factors[2][RUNS];
        pin_all(partial);
        ptx::wgmma_fence();
        multiply(partial, tile, false);
        ptx::wgmma_commit();
        read_factors(factors, tile, first);
        pin_all(factors);
        ptx::wgmma_wait<0>();
        pin_all(partial);
        if (tile == ROW_TILES - 1) {
          ring.next();
          ring.release_last();
        }
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i)
          acc[tile][i] = fmaf(float(partial[i]), factors[i / 2 % 2][i / 4 * 8 / RUN_COLUMNS], acc[tile][i]);
      }
    }
  }
{% endif %}
};
