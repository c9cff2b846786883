// Schedule: every token meets the one weight.
struct Schedule {
  static constexpr bool RAGGED = false;

  DEVICE bool prepare(const Params&, int) { return true; }
  DEVICE int count(const Params& p) const { return ceil_div(p.m, TOKENS) * ACROSS; }
  DEVICE Tile at(const Params& p, u32 index) const { return {corner_at(index, p.m), p.m, 0}; }
  static DEVICE int first_token(const Params&, Tile tile) { return tile.token; }
};
