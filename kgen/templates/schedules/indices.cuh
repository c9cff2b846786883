// Schedule: DeepGEMM's contiguous layout. Each token names its expert, which changes only at multiples of 128.
static_assert(128 % TOKENS == 0);

struct Schedule {
  static constexpr bool RAGGED = false;

  DEVICE bool prepare(const Params&, int) {
    ptx::wait_for_inputs();
    return true;
  }
  DEVICE int count(const Params& p) const { return ceil_div(p.m, TOKENS) * ACROSS; }
  DEVICE Tile at(const Params& p, u32 index) const {
    const Place corner = corner_at(index, p.m);
    return {corner, p.m, clamped(p.routes[corner.token / 128 * 128], 0, EXPERTS - 1)};  // padding has -1
  }
  static DEVICE int first_token(const Params&, Tile tile) { return tile.token; }
};
