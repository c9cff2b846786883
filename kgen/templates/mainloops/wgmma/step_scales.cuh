// Each step's FP8 scales travel with its tokens. A stage holds the tokens' own, counted from a multiple of four
// so that a bulk copy can bring them, and then one for each run of columns.
constexpr int RUN_COLUMNS = {{ spec.run_columns }};  // never straddle two weight scales
constexpr int RUNS = COLUMNS / RUN_COLUMNS;
constexpr int FIRST_RUN = TOKENS + 4;
static_assert(FIRST_RUN + RUNS <= STEP_SCALES && STEP_SCALES % 4 == 0);

DEVICE int first_scale(Tile tile) { return Schedule::RAGGED ? tile.token % 4u : 0; }

DEVICE int scale_row(Tile tile, int run) { return u32(weight_row(tile.channel, run * RUN_COLUMNS)) / SCALE_ROWS; }
DEVICE Strided scales_of_run(const Params& p, Tile tile, int run) {
  return p.w.scales.of(tile.expert).from(scale_row(tile, run));
}

// One lane does this, and leaves its scheduler to the consumers.
DEVICE void produce_scales_in_bulk(const Params& p, Shared& s) {
  Cursor<TOKEN_STAGES> at;
  for (Walk walk(p, s); walk.more(); walk.next()) {
    const Tile tile = walk.tile();
    const int first = tile.token - first_scale(tile);
    const int count = TOKENS_GROUPED ? smaller(Schedule::RAGGED ? FIRST_RUN : TOKENS, p.m - first) : 0;
    const int whole = count & ~3;
    const u8* tokens = p.token_scales.data + 4 * first + i64(walk.first_step) * p.token_scales.group_stride;
    const u8* runs = scales_of_run(p, tile, 0).data + i64(walk.first_step) * p.w.scales.group_stride;
#pragma unroll 1
    for (int group = walk.first_step; group < walk.end_step; ++group, at.advance()) {
      ptx::pin_global(tokens), ptx::pin_global(runs);  // or each step would work them out from the start
      float* to = s.step_scales[at.stage];
      Barrier& full = s.token_ring.full[at.stage];
      ptx::wait_idly(s.token_ring.empty[at.stage], at.phase ^ 1);
      if (whole) ptx::expect(full, 4 * whole), ptx::load_bytes(to, tokens, 4 * whole, full);
#pragma unroll 1
      for (int i = whole; i < count; ++i) ptx::copy_word_async(to + i, tokens + 4 * i);
#pragma unroll
      for (int run = 0; run < RUNS * WEIGHTS_GROUPED; ++run) {
        const i64 below = scale_row(tile, run) - scale_row(tile, 0);
        ptx::copy_word_async(to + FIRST_RUN + run, runs + below * p.w.scales.stride);
      }
      ptx::arrive_after_copies(full);
      tokens += p.token_scales.group_stride, runs += p.w.scales.group_stride;
    }
  }
}

// A warp copies word by word, which suits any strides. UE8M0 scales pass through its registers instead, so
// that the consumers only ever see floats.
template <bool UNPACK> DEVICE void produce_scales_by_word(const Params& p, Shared& s) {
  const int lane = threadIdx.x % 32;
  Cursor<TOKEN_STAGES> at;
  for (Walk walk(p, s); walk.more(); walk.next()) {
    const Tile tile = walk.tile();
    const Strided tokens = p.token_scales.from(tile.token), run = scales_of_run(p, tile, lane % RUNS);
    // This loop must keep up with the tensor cores on 32 registers. The host keeps strides short enough.
    const int last = (smaller(TOKENS, p.m - tile.token) - 1) * tokens.stride;
#pragma unroll 1
    for (int group = walk.first_step; group < walk.end_step; ++group, at.advance()) {
      const auto send = [&](int slot, const Strided& scales, u32 offset) {
        float* to = s.step_scales[at.stage] + lane + slot;
        const u8* first = reinterpret_cast<const u8*>(scales.group_word(0, group));
        const u32* word = reinterpret_cast<const u32*>(first + offset);
        if (UNPACK) *to = scales.group_value(*word, group);
        else ptx::copy_word_async(to, word);
      };
      ptx::wait_idly(s.token_ring.empty[at.stage], at.phase ^ 1);
      if (WEIGHTS_GROUPED && lane < RUNS) send(FIRST_RUN, run, 0);  // first, or its addresses would spill
      int offset = lane * tokens.stride;
      ptx::pin(offset);  // or every copy's offset would be hoisted, and spill
#pragma unroll(UNPACK ? 1 : 8)
      for (int slot = 0; slot < TOKENS * TOKENS_GROUPED; slot += 32, offset += 32 * tokens.stride)
        send(first_scale(tile) + slot, tokens, smaller(offset, last));
      if (UNPACK) ptx::arrive(s.token_ring.full[at.stage]);
      else ptx::arrive_after_copies(s.token_ring.full[at.stage]);
    }
  }
}

DEVICE void produce_step_scales(const Params& p, Shared& s) {
  ptx::wait_for_inputs();
  if (scales_go_in_bulk(p)) {
    if (ptx::elect()) produce_scales_in_bulk(p, s);
  } else if (p.token_scales.type == Strided::UE8M0 || p.w.scales.type == Strided::UE8M0) {
    produce_scales_by_word<true>(p, s);
  } else {
    produce_scales_by_word<false>(p, s);
  }
}
