// TMA is slow on rows past a tensor's end, so a tile at an edge takes a shorter box, or none.
// The rest of its stage keeps stale bytes, whose accumulators are never stored.
DEVICE int box_rows(int needed, int whole, int short_rows) {
  return needed <= 0 ? 0 : needed <= short_rows ? short_rows : whole;
}
DEVICE int weight_rows(Tile tile) {  // of each part
  if (OUT_N % CLUSTER_CHANNELS == 0) return OUT_CHANNELS;
  return box_rows(OUT_N - tile.channel, OUT_CHANNELS, OUT_N % OUT_CHANNELS);
}

// Weights that may not be loaded before the PDL wait can still be brought as far as L2.
DEVICE void prefetch_weights(const Params& p, const Walk& walk) {
  const Tile tile = walk.tile();
  const int rows = weight_rows(tile), end_step = smaller(walk.first_step + WEIGHT_STAGES, walk.end_step);
#pragma unroll 1
  for (int column = walk.first_step * STEP_BYTES; rows && column < end_step * STEP_BYTES; column += BOX_BYTES)
    ptx::prefetch_box(p.weight_maps[rows < CHANNELS], column, tile.channel);
}

DEVICE void produce_weights(const Params& p, Shared& s) {
  if (BORROWED && !EXPERTS) prefetch_weights(p, Walk(p, s));
  if (BORROWED) ptx::wait_for_inputs();
  // Weights that only a tile or two of tokens will read need not stay in L2. Nothing is prefetched
  // beyond the ring: that costs 4 to 11%, and 45% for small experts.
  const bool once = p.m <= larger(2 * TOKENS, EXPERTS * TOKENS / 2);
  Cursor<WEIGHT_STAGES> at;
  for (Walk walk(p, s); walk.more(); walk.next()) {
    const Tile tile = walk.tile();
    const int row = tile.expert * N + tile.channel, rows = weight_rows(tile);
    const TensorMap& map = p.weight_maps[rows < OUT_CHANNELS];
    const int group_bytes = clamped(GROUP_PITCH / PARTS - tile.channel, 0, OUT_CHANNELS) * sizeof(Group);
    const Group* groups = reinterpret_cast<const Group*>(weights_of(p, tile.expert).groups) + tile.channel;
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step, at.advance()) {
      Barrier& full = s.weight_ring().full[at.stage];
      ptx::wait_idly(s.weight_ring().empty[at.stage], at.phase ^ 1);
      ptx::arrive_expecting(full, PARTS * (rows * STEP_BYTES + STAGE_GROUPS * group_bytes));
      if (MULTICAST > 1 && rows == 0) continue;
#pragma unroll
      for (int box = 0; box < BOXES; ++box)
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          u8* to = s.weights[at.stage][box] + part * OUT_CHANNELS * BOX_BYTES;
          const int column = step * STEP_BYTES + box * BOX_BYTES;
          if (once) ptx::load_box_once(to, map, column, row + part * OUT_N, full);
          else ptx::load_box(to, map, column, row + part * OUT_N, full);
        }
#pragma unroll 1
      for (int i = 0; i < STAGE_GROUPS; ++i) {
        const i64 group = group_at(step * STEP_BLOCKS, i * GROUP_K);
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          ptx::load_bytes(&s.groups[(at.stage * STAGE_GROUPS + i) * CHANNELS + part * OUT_CHANNELS],
                          groups + group * GROUP_PITCH + part * OUT_N, group_bytes, full);
      }
    }
  }
}

// Under multicast, each block fetches half of the tokens for both.
DEVICE void produce_tokens(const Params& p, Shared& s) {
  constexpr int SHARE = TOKENS / MULTICAST;
  const int first_row = blockIdx.x % MULTICAST * SHARE;
  ptx::wait_for_inputs();
  if (p.late_trigger) ptx::launch_dependents();
  Cursor<TOKEN_STAGES> at;
  for (Walk walk(p, s); walk.more(); walk.next()) {
    const Tile tile = walk.tile();
    const auto rows_from = [&](int row) { return box_rows(tile.end - tile.token - row, SHARE, p.short_tokens); };
    const int own_rows = rows_from(first_row), rows = rows_from(0) + (MULTICAST > 1 ? rows_from(SHARE) : 0);
    const TensorMap& map = p.token_maps[own_rows < SHARE];
    const int token = tile.token + first_row, end_atom = walk.end_step * STEP_ATOMS;
#pragma unroll 1
    for (int atom = walk.first_step * STEP_ATOMS; atom < end_atom; atom += STAGE_ATOMS, at.advance()) {
      Barrier& full = s.token_ring.full[at.stage];
      ptx::wait_idly(s.token_ring.empty[at.stage], at.phase ^ 1);
      ptx::arrive_expecting(full, STAGE_ATOMS * rows * 128);
      if (own_rows == 0) continue;
#pragma unroll
      for (int i = 0; i < STAGE_ATOMS; ++i) {
        u8* to = s.tokens[at.stage][i] + first_row * 128;
        if (MULTICAST > 1) ptx::multicast_box(to, map, (atom + i) * 128, token, full, (1 << MULTICAST) - 1);
        else ptx::load_box(to, map, (atom + i) * 128, token, full);
      }
    }
  }
}

// A row of the weight for any `row` at all, and the right one for a row whose output is stored.
DEVICE int factor_row(Tile tile, int row) {
  return smaller(PARTS == 1 ? tile.channel + row : weight_row(tile.channel, row), N - 1);
}

DEVICE void prefetch_factors(const Params& p, Tile tile) {
  const int channel = factor_row(tile, smaller(threadIdx.x % 32 * 8, CHANNELS - 1));
  if (Scaling::CHANNELS_SCALED) p.w.scales.of(tile.expert).prefetch(Scaling::scale_index(channel));
  p.bias.of(tile.expert).prefetch(channel);
}

// Gathers what the epilogue multiplies by and adds, while the mainloop runs.
DEVICE void produce_factors(const Params& p, Shared& s) {
  const int lane = threadIdx.x % 32;
  Walk walk(p, s);
  Tile tile = walk.tile();
  prefetch_factors(p, tile);
  ptx::wait_for_inputs();
  for (Cursor<1> at; walk.more(); at.advance()) {
    ptx::wait_idly(s.factor_ring.empty[0], at.phase ^ 1);
#pragma unroll 1
    for (int i = lane; i < larger(TOKENS, CHANNELS); i += 32) {
      const int channel = factor_row(tile, i), token = smaller(tile.token + i, p.m - 1);
      const auto scale = fetch_channel_scale(weights_of(p, tile.expert), channel);
      const auto bias = p.bias.of(tile.expert).fetch(channel, Strided::MINUS_ZERO);
      const auto token_scale = TOKENS_SCALED ? p.token_scales.fetch(token) : Strided::Pending{};
      if (i < CHANNELS) s.channel_factors[i] = {scale.value(), bias.value()};
      if (i < TOKENS) s.token_factors[i] = token_scale.value();
    }
    if (lane == 0) s.tile = tile;
    walk.next();
    if (walk.more()) prefetch_factors(p, tile = walk.tile());
    if (lane == 0) s.next_tile = tile;
    ptx::arrive(s.factor_ring.full[0]);
  }
}
