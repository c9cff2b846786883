// A block that takes several slices of K sets each one's result aside while the next is accumulated.
{% if spec.split > 1 %}
// Another block's slices come before or after these, so they stay apart until the cluster adds them all.
struct EarlierSlices {
  const Params& p;
  Shared& s;
  const Scaling& scaling;
  const int warp;

  DEVICE void add_to(Accumulators&) const {}
  DEVICE void set_aside(const Accumulators& acc, int slice) const { TileStore(p, s, scaling, warp).lay_down(acc, slice); }
};
{% else %}
// Their total waits in spare registers, then in the staging buffers, which are idle, and then after Shared.
struct EarlierSlices {
  static constexpr int FOURS = ROW_TILES * COLUMNS / 8, HELD = {{ spec.held_totals }} / 4;
  static constexpr int STAGED = smaller(STAGING * PIECE_BYTES / (128 * 16), FOURS - HELD), OTHERS = FOURS - HELD - STAGED;
  struct alignas(16) Four { float values[4]; };
  Shared& s;
  const int warpgroup;
  Four held[larger(HELD, 1)] = {};

  DEVICE EarlierSlices(const Params&, Shared& s, const Scaling&, int warp) : s(s), warpgroup(warp / 4) {}

  DEVICE Four& total(int four) {
    if (four < HELD) return held[four];
    Four* staged = reinterpret_cast<Four*>(s.staging + warpgroup * STAGING * PIECE_BYTES);
    if (four < HELD + STAGED) return staged[(four - HELD) * 128 + threadIdx.x % 128];
    static_assert(DECODER_BYTES + sizeof(Shared) + OTHERS * 32 * WARPS * sizeof(Four) <= SHARED_BYTES);
    return reinterpret_cast<Four*>(&s + 1)[(four - HELD - STAGED) * 32 * WARPS + threadIdx.x];
  }
  static DEVICE float& acc_at(Accumulators& acc, int index) { return acc[index / (COLUMNS / 2)][index % (COLUMNS / 2)]; }

  DEVICE void add_to(Accumulators& acc) {
#pragma unroll
    for (int four = 0; four < FOURS; ++four) {
      const Four earlier = total(four);
#pragma unroll
      for (int i = 0; i < 4; ++i) acc_at(acc, 4 * four + i) += earlier.values[i];
    }
  }

  DEVICE void set_aside(Accumulators& acc, int slice) {
    if (STAGED && slice == 0) {
      if (OUT_MAPPED && threadIdx.x % 128 == 0) ptx::wait_for_store_reads();
      ptx::sync_threads(1 + warpgroup, 128);  // the last tile's output has left the buffers
    }
#pragma unroll
    for (int four = 0; four < FOURS; ++four)
      total(four) = {acc_at(acc, 4 * four), acc_at(acc, 4 * four + 1), acc_at(acc, 4 * four + 2), acc_at(acc, 4 * four + 3)};
  }
};
{% endif %}

DEVICE void run_slices(Mainloop& mainloop, Accumulators& acc, Walk walk, Tile tile, EarlierSlices earlier) {
#pragma unroll 1
  for (int slice = 0;; ++slice, walk.first_step = walk.end_step) {
    walk.end_step = smaller(walk.first_step + SLICE_STEPS, STEPS);
    mainloop.run(acc, walk, tile);
    if (slice > 0) earlier.add_to(acc);
    if (slice == OWN_SLICES - 1) return;
    earlier.set_aside(acc, slice);
#pragma unroll
    for (int i = 0; i < ROW_TILES * COLUMNS / 2; ++i) acc[i / (COLUMNS / 2)][i % (COLUMNS / 2)] = 0;
  }
}
