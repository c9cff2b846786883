// Scales a tile's accumulators and stores the outputs. A lane's accumulators come in fours, each from a 16 x 8 patch:
// two neighbouring columns in row g, then the same in row g + 8. All the parts of an output are in one lane.
struct TileStore {
  static constexpr int TILE_ACCUMULATORS = COLUMNS / 2, TILE_OUTPUTS = TILE_ACCUMULATORS / PARTS;
  const Params& p;
  Shared& s;
  const Scaling& scaling;
  const int warp;
  int lane = threadIdx.x % 32;

  DEVICE TileStore(const Params& p, Shared& s, const Scaling& scaling, int warp)
      : p(p), s(s), scaling(scaling), warp(warp) {
    ptx::pin(lane);  // or every address would be worked out before the mainloop, and spill
  }

  // Where a lane's accumulator lies within the block's tile. An output lies where its first part does.
  DEVICE Place place(int index) const {
    const int first_row = (warp / 4 * ROW_TILES + index / TILE_ACCUMULATORS) * 64 + warp % 4 * 16;
    const int row = tile_row(first_row, 0) + (lane >> 2) + tile_row(0, index / 2 % 2 * 8);
    const int column = index % TILE_ACCUMULATORS / 4 * 8 + (lane & 3) * 2 + index % 2;
    return ROWS_ARE_CHANNELS ? Place{column, row} : Place{row, column};
  }
  static DEVICE int index_of(int output, int part = 0) {
    constexpr int RUN = ROWS_ARE_CHANNELS ? 2 : TILE_OUTPUTS;  // accumulators in a row that are of one part
    return (output / RUN * PARTS + part) * RUN + output % RUN;
  }
  static DEVICE Accumulator acc_at(const Accumulators& acc, int index) {
    return acc[index / TILE_ACCUMULATORS][index % TILE_ACCUMULATORS];
  }

  DEVICE float scaled(Accumulator acc, Place at) const {
    return scaling(Decoder::total(acc), s.token_factors[at.token], s.channel_factors[at.channel].scale);
  }
  DEVICE float bias(Place at) const { return s.channel_factors[at.channel].bias; }
  DEVICE float biased(Accumulator acc, Place at) const { return scaled(acc, at) + bias(at); }

{% set path = "split" if spec.split > 1 else "staged" if spec.staging else "direct" %}
{% include "mainloops/wgmma/store_" ~ path ~ ".cuh" %}
};
