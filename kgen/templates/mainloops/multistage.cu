{% include "prelude.cuh" %}

{{ spec.split_params.declaration }}

{% include "mainloops/gemm.cuh" %}

// The multistage mainloop: mma.sync on tall tiles. Tokens are operand A, and weights are decoded into operand B.
//
//   global --cp.async--> ring --ldmatrix--> registers --decode--> mma.sync
//            STAGES - 1 stages ahead        one step ahead
//
// A step is 32 bytes of K: half a field. The warps share a tile as WARPS_M x WARPS_N, and with two WARPS_K
// each takes one half of every field. A block takes one tile, but the tiles of a last wave that would leave SMs
// idle are split along K. Their pieces leave accumulators in a workspace, and a second launch adds those up in order.
constexpr int WARPS_M = {{ spec.warps_m }};
constexpr int WARPS_N = {{ spec.warps_n }};
constexpr int WARPS_K = {{ spec.warps_k }};
constexpr bool SPLITS = {{ spec.pieces > 1 }};
constexpr int STAGE_FIELDS = {{ spec.fields }};
constexpr int STAGES = {{ spec.stages }};
constexpr int WEIGHT_FIELDS = {{ spec.weight_fields }};  // a stage of weights: a whole block, unless they are operands already
constexpr int WEIGHT_STAGES = {{ spec.weight_stages }};
constexpr bool PROMOTES = {{ spec.promotes }};  // or else any group's scale goes into the decoded weights

constexpr int ROW_TILES = TOKENS / WARPS_M / 16;  // a warp's tokens, in sixteens
constexpr int OCTETS = CHANNELS / WARPS_N / 8;  // and its weight rows, in eights
constexpr int OUT_OCTETS = OCTETS / PARTS;
constexpr int WEAVE = {{ spec.weave }};  // octets whose rows interleave, so that a lane's outputs are neighbours
constexpr int RUN_FIELDS = GROUP_K ? smaller(GROUP_K / FIELD_K, FIELDS) : FIELDS;  // fields under one scale
constexpr int HALVES = 2 / WARPS_K;  // of a field, that one warp takes
constexpr int STAGE_STEPS = STAGE_FIELDS * HALVES;

// The weight row, within a warp's share of one part, that is this column of an octet.
DEVICE u32 woven(u32 octet, u32 column) {
  return octet / WEAVE * 8 * WEAVE + column / 2 * 2 * WEAVE + octet % WEAVE * 2 + column % 2;
}

// The group of a field, in a block that exists. Only padding past K needs the clamp.
DEVICE u32 group_within(u32 block, u32 field) {
  if (K % BLOCK_K || GROUP_K > BLOCK_K) return group_at(block, field * FIELD_K);
  return block * (FIELDS / RUN_FIELDS) + field / RUN_FIELDS;
}

// Where a warp works within the block's tile.
struct Warp {
  u32 token, channel, k;
  DEVICE explicit Warp(u32 index)
      : token(index / WARPS_N % WARPS_M * 16 * ROW_TILES), channel(index % WARPS_N * 8 * OUT_OCTETS),
        k(WARPS_K == 1 ? 0 : index / (WARPS_M * WARPS_N)) {}
};

using RowTile = Accumulator[OCTETS][4];
using Accumulators = RowTile[ROW_TILES];

{% include "mainloops/multistage/panel.cuh" %}

{% if spec.relays_weights %}
{% include weights.loader | string %}

{% endif %}
{% include "mainloops/multistage/ring.cuh" %}

{% include "mainloops/multistage/multiply.cuh" %}

{% include "mainloops/multistage/store.cuh" %}

struct Shared {
  union {
    Ring ring;
    Quad partials[WARPS_K == 1 ? 1 : TOKENS * CHANNELS / 4];
  };
  Factors factors;
  Schedule schedule;
};

// Leaves the totals with the warps that took the first halves.
DEVICE void add_halves(Shared& s, Accumulators& acc, Warp warp) {
  Quad* own = s.partials + threadIdx.x % TILE_THREADS;
  ptx::sync_block();  // every warp has left the ring
#pragma unroll
  for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile)
    if (warp.k == 1) put_partials(own + row_tile * ROW_TILE_QUADS, acc[row_tile]);
  ptx::sync_block();
#pragma unroll
  for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile)
    if (warp.k == 0) add_partials(acc[row_tile], own + row_tile * ROW_TILE_QUADS);
}

// What a block does: piece `number` of the `count` that share a tile.
struct Piece {
  u32 tile = blockIdx.x, number = 0, count = 1;

  DEVICE explicit Piece(const Split& split) {
    if (!SPLITS || (blockIdx.x < split.whole_tiles && !split.adders)) return;
    const u32 index = blockIdx.x - (split.adders ? 0 : split.whole_tiles);
    count = split.adders ? split.adders : split.pieces;
    tile = split.whole_tiles + index / count, number = index % count;
  }
};

// A thread's place in the workspace, which is [split tiles][pieces][ROW_TILES][ROW_TILE_QUADS].
DEVICE Quad* workspace_at(const Split& split, u32 tile, u32 piece, int row_tile) {
  const u32 index = ((tile - split.whole_tiles) * split.pieces + piece) * ROW_TILES + row_tile;
  return reinterpret_cast<Quad*>(split.workspace) + u64(index) * ROW_TILE_QUADS + threadIdx.x % TILE_THREADS;
}

// Loads come in batches, for fewer round trips to L2.
DEVICE void add_pieces(RowTile& acc, const Split& split, u32 tile, int row_tile) {
  constexpr int BATCH = clamped(ROW_TILES / 2, 2, 4);
#pragma unroll 1
  for (u32 first = 0; first < split.pieces; first += BATCH) {
    Quad quads[BATCH][OCTETS] = {};
    const Quad* own = workspace_at(split, tile, first, row_tile);
#pragma unroll
    for (int i = 0; i < BATCH * OCTETS; ++i)
      if (first + i / OCTETS < split.pieces)
        quads[i / OCTETS][i % OCTETS] = own[i / OCTETS * ROW_TILES * ROW_TILE_QUADS + i % OCTETS * TILE_THREADS];
#pragma unroll
    for (int i = 0; i < BATCH * OCTETS; ++i) add_quad(acc[i % OCTETS], quads[i / OCTETS][i % OCTETS]);
  }
}

// The second launch. A tile's blocks, and their WARPS_K sets of warps, take its ROW_TILES in turn.
DEVICE void finish_split_tile(const Params& p, Shared& s, Piece piece, Tile tile, Warp warp) {
  const PendingFactors factors(p, tile);
  int row_tile = piece.number * WARPS_K + warp.k;
  const auto remains = [&] { return row_tile < ROW_TILES && has_tokens(tile, warp, row_tile); };
  RowTile acc = {};
  if (remains()) add_pieces(acc, p.split, piece.tile, row_tile);
  factors.publish(s.factors);
  ptx::sync_block();
  const Scaling scaling(p);
#pragma unroll 1
  while (remains()) {
    store(p, s.factors, scaling, acc, tile, warp, row_tile);
    row_tile += piece.count * WARPS_K;
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i) acc[i / 4][i % 4] = 0;
    if (remains()) add_pieces(acc, p.split, piece.tile, row_tile);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ spec.resident }})
{{ spec.name }}(const __grid_constant__ Params p) {
  Shared& s = shared<Shared, DECODER_BYTES>();
  const Warp warp(ptx::shuffle(threadIdx.x / 32, 0));  // tells the compiler that it is uniform
  const Piece piece(p.split);

  ptx::wait_for_inputs();
  ptx::launch_dependents();
  if (!s.schedule.prepare(p, piece.tile)) return;
  const Tile tile = s.schedule.at(p, piece.tile);
  if (SPLITS && p.split.adders) return finish_split_tile(p, s, piece, tile, warp);

  const Weights w = weights_of(p, tile.expert);
  const int first_block = piece.number * BLOCKS / piece.count, end_block = (piece.number + 1) * BLOCKS / piece.count;
  Producer producer(p, w, tile, first_block, end_block);
  producer.start(s.ring);
  if (piece.count == 1) PendingFactors(p, tile).publish(s.factors);

  Accumulators acc = {};
  Consumer(p, w, s.ring, tile, warp).run(acc, producer);
  if (WARPS_K > 1) add_halves(s, acc, warp);
  if (warp.k > 0) return;

  const Scaling scaling(p);
#pragma unroll
  for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
    if (!has_tokens(tile, warp, row_tile)) break;
    if (piece.count > 1) put_partials(workspace_at(p.split, piece.tile, piece.number, row_tile), acc[row_tile]);
    else store(p, s.factors, scaling, acc[row_tile], tile, warp, row_tile);
  }
}
