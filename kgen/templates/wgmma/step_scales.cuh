// One warp sends each step's FP8 scales along with its tokens: first one for each token, then one for
// each run of columns. It copies word by word, which suits any strides. UE8M0 scales pass through its
// registers instead, so that the consumers only ever see floats.
template <int RUNS, int RUN_COLUMNS, bool UNPACK> DEVICE void feed_step_scales(const Params& p, Shared& s) {
  const int lane = threadIdx.x % 32;
  Cursor<TOKEN_STAGES> at;
  for (Walk walk(p, s); walk.more(); walk.next()) {
    const Tile tile = walk.tile();
    const Strided tokens = p.token_scales.from(tile.token);
    const int channel = real_channel(tile.channel + lane % RUNS * RUN_COLUMNS);
    const Strided run = p.w.scales.of(tile.expert).from(channel / SCALE_ROWS);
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
      ptx::wait(s.token_ring.empty[at.stage], at.phase ^ 1);
      int offset = lane * tokens.stride;
      ptx::pin(offset);  // or every copy's offset would be hoisted, and spill
#pragma unroll(UNPACK ? 1 : 8)
      for (int slot = 0; slot < TOKENS * TOKENS_GROUPED; slot += 32, offset += 32 * tokens.stride)
        send(slot, tokens, smaller(offset, last));
      if (WEIGHTS_GROUPED && lane < RUNS) send(TOKENS, run, 0);
      if (UNPACK) ptx::arrive(s.token_ring.full[at.stage]);
      else ptx::arrive_after_copies(s.token_ring.full[at.stage]);
    }
  }
}
