// Schedule: each expert has one run of tokens, of any length, and its tiles follow those of the expert before.
// Only the GPU knows the runs, so each block counts the tiles for itself.
struct Schedule {
  static constexpr bool RAGGED = true;
  Span spans[EXPERTS];
  int tiles_before[EXPERTS + 1];  // counted down the tokens, not across

  // Each lane of one warp takes a run of experts.
  DEVICE void count_tiles(const Params& p) {
    constexpr int RUN = ceil_div(EXPERTS, 32);
    const int lane = threadIdx.x, most = p.m / TOKENS + EXPERTS;  // only runs that overlap can reach it
    int own = 0;
#pragma unroll 8
    for (int i = 0; i < RUN; ++i) {
      const int expert = lane * RUN + i;
      const Span span = Span::of(p, smaller(expert, EXPERTS - 1));
      own += ceil_div(span.end - span.first, TOKENS);
      if (expert < EXPERTS) spans[expert] = span, tiles_before[expert + 1] = own;
    }
    int before = ptx::shuffle(own, larger(lane - 1, 0)) * (lane > 0);
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2)
      before = smaller(before + ptx::shuffle(before, larger(lane - gap, 0)), most);
#pragma unroll 8
    for (int i = 1; i <= RUN; ++i)
      if (const int at = lane * RUN + i; at <= EXPERTS) tiles_before[at] = smaller(tiles_before[at] + before, most);
    if (lane == 0) tiles_before[0] = 0;
  }

  DEVICE bool prepare(const Params& p, int first_index) {
    ptx::wait_for_inputs();
    if (threadIdx.x < 32) count_tiles(p);
    ptx::sync_block();
    return first_index < count(p);
  }
  DEVICE int count(const Params&) const { return tiles_before[EXPERTS] * ACROSS; }

  DEVICE Tile at(const Params&, u32 index) const {
    const int down = index / ACROSS;
    int expert = 0;
#pragma unroll
    for (int step = {{ 2 ** (problem.experts - 1).bit_length() // 2 }}; step > 0; step /= 2)
      if (tiles_before[smaller(expert + step, EXPERTS)] <= down) expert += step;
    const Span span = spans[expert];
    const Place corner = corner_at(index - tiles_before[expert] * ACROSS, span.end - span.first);
    return { {span.first + corner.token, corner.channel}, span.end, expert};
  }
  static DEVICE int first_token(const Params&, Tile tile) { return tile.token; }
};
