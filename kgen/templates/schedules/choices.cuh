{% include "choices.cuh" %}

// Schedule: row i is token i / top_k through the expert routes[i], in a tile of its own, so nothing is sorted or
// copied beforehand. Neighbouring blocks take the same channels, so rows that share an expert meet it in L2.
static_assert(TOKENS == 1);

struct Schedule {
  static constexpr bool RAGGED = false;

  DEVICE bool prepare(const Params& p, u32 index) {
    ptx::wait_for_inputs();
    return at(p, index).expert >= 0;
  }
  DEVICE Tile at(const Params& p, u32 index) const {
    const int row = index % p.m;
    return { {row, int(index / p.m * CLUSTER_CHANNELS)}, row + 1, chosen_expert(p.routes, p.wide_routes, row, EXPERTS)};
  }
  static DEVICE int first_token(const Params& p, Tile tile) { return u32(tile.token) / p.top_k; }
};
