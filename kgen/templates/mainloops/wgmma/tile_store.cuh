// Scales a tile's accumulators and stores them. A quad is a lane's four accumulators in one 16 x 8 patch:
// two neighbouring columns in row g, then the same in row g + 8.
struct TileStore {
  static constexpr int TILE_QUADS = COLUMNS / 8, WARP_QUADS = ROW_TILES * TILE_QUADS;
  const Params& p;
  Shared& s;
  const Scaling& scaling;
  const int warp;
  int lane = threadIdx.x % 32;

  DEVICE TileStore(const Params& p, Shared& s, const Scaling& scaling, int warp)
      : p(p), s(s), scaling(scaling), warp(warp) {
    ptx::pin(lane);  // or every address would be worked out before the mainloop, and spill
  }

  // Where accumulator i of a quad lies within the block's tile.
  DEVICE Place place(int quad, int i) const {
    const int row = (warp / 4 * ROW_TILES + quad / TILE_QUADS) * 64 + warp % 4 * 16 + (lane >> 2) + i / 2 * 8;
    const int column = quad % TILE_QUADS * 8 + (lane & 3) * 2 + i % 2;
    return ROWS_ARE_CHANNELS ? Place{column, row} : Place{row, column};
  }
  static DEVICE Accumulator acc_at(const Accumulators& acc, int quad, int i) {
    return acc[quad / TILE_QUADS][quad % TILE_QUADS * 4 + i];
  }

  DEVICE float scaled(Accumulator acc, Place at) const {
    return scaling(Decoder::total(acc), s.token_factors[at.token], s.channel_factors[at.channel].scale);
  }
  DEVICE float bias(Place at) const { return s.channel_factors[at.channel].bias; }
  DEVICE float value(Accumulator acc, Place at) const { return Epilogue::apply(scaled(acc, at) + bias(at)); }

{% set path = "split" if spec.split > 1 else "staged" if spec.staging else "direct" %}
{% include "mainloops/wgmma/store_" ~ path ~ ".cuh" %}
};
