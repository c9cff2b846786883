{% include "prelude.cuh" %}

{% include "mainloops/gemm.cuh" %}

// The frame of both Hopper mainloops. Blocks are persistent, and walk the tiles. The last warpgroup
// produces for the others, one warp to a job:
//
//   weights ----> ring ---.
//   tokens -----> ring ---+--> WARPGROUPS consumers, each with ROW_TILES x 64 rows by COLUMNS of accumulators
//   factors ----> slot ---'
//
// A cluster is either two tiles side by side that MULTICAST their tokens, or one tile with SPLIT_K blocks.
constexpr int WARPGROUPS = {{ spec.warpgroups }};
constexpr int ROW_TILES = {{ spec.row_tiles }};
constexpr int COLUMNS = {{ spec.columns }};
constexpr bool ROWS_ARE_CHANNELS = {{ spec.decodes }};
constexpr int MULTICAST = {{ spec.pair }};
constexpr int SPLIT_K = {{ spec.split }};
constexpr int STEP_BLOCKS = {{ spec.blocks }};  // a stage of weights is one step along K
constexpr int WEIGHT_STAGES = {{ spec.weight_stages }};
constexpr int BOX_BYTES = {{ spec.box_bytes }};  // the width of one copy of weights, and of its swizzle
constexpr int STAGE_GROUPS = {{ spec.stage_groups }};  // rows of scales that travel with the weights
constexpr int STAGE_ATOMS = {{ spec.stage_atoms }};  // a stage of tokens, in swizzle atoms of 128 bytes of K
constexpr int STEP_SCALES = {{ spec.step_scales }};  // words that travel with the tokens
constexpr int TOKEN_STAGES = {{ spec.token_stages }};
constexpr int PIECE_COLUMNS = {{ spec.piece_columns }};  // a piece of output is what 64 rows of these give
constexpr int STAGING = {{ spec.staging }};  // pieces of output that a warpgroup can stage; 0 stores directly
constexpr bool OUT_MAPPED = {{ spec.out_mapped }};  // whether TMA can take them
constexpr int CONSUMER_REGISTERS = {{ spec.consumer_registers }};
constexpr int PRODUCER_REGISTERS = {{ spec.producer_registers }};

{% if spec.slices %}
{% include "mainloops/slices.cuh" %}
constexpr int OWN_SLICES = SLICES / SPLIT_K;
constexpr int SLICE_STEPS = ceil_div(SLICE_BLOCKS, STEP_BLOCKS);
static_assert(SLICES % SPLIT_K == 0 && (SLICES == 1 || SLICE_BLOCKS % STEP_BLOCKS == 0));

{% endif %}
{% include "mainloops/wgmma/pipeline.cuh" %}

{% include "mainloops/wgmma/producers.cuh" %}

{% include "mainloops/wgmma/" ~ spec.mainloop ~ ".cuh" %}

{% include "mainloops/wgmma/tile_store.cuh" %}

{% if spec.own_slices > 1 %}
{% include "mainloops/wgmma/run_slices.cuh" %}

{% endif %}
DEVICE void consume(const Params& p, Shared& s, int warp) {
  if (BORROWED) ptx::wait_for_inputs();
  Mainloop mainloop(p, s, warp);
  const Scaling scaling(p);
  Walk walk(p, s);
  Tile tile = walk.tile();
  ptx::wait_for_inputs();
  for (Cursor<1> factors; walk.more(); walk.next(), factors.advance()) {
    Accumulators acc = {};
{% if spec.own_slices > 1 %}
    run_slices(mainloop, acc, walk, tile, {p, s, scaling, warp});
{% else %}
    mainloop.run(acc, walk, tile);
{% endif %}
    ptx::wait(s.factor_ring.full[0], factors.phase);
    TileStore(p, s, scaling, warp).store(acc, s.tile);
    tile = s.next_tile;
    ptx::arrive(s.factor_ring.empty[0]);
  }
  if (OUT_MAPPED && threadIdx.x % 128 == 0) ptx::wait_for_store_reads();
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ spec.resident }})
{% if spec.cluster > 1 %}
__cluster_dims__(MULTICAST * SPLIT_K, 1, 1)
{% endif %}
{{ spec.name }}(const __grid_constant__ Params p) {
  Shared& s = shared<Shared, DECODER_BYTES>();
  const int warp = ptx::shuffle(threadIdx.x / 32, 0);  // tells the compiler that it is uniform

  if (!p.late_trigger) ptx::launch_dependents();
  if (warp == WARPS && ptx::elect()) {
    ptx::prefetch_map(p.weight_maps[0]);
    if (OUT_N % OUT_CHANNELS) ptx::prefetch_map(p.weight_maps[1]);
    ptx::prefetch_map(p.token_maps[0]);
    if (p.short_tokens) ptx::prefetch_map(p.token_maps[1]);
    if (OUT_MAPPED) ptx::prefetch_map(p.out_map);
  }
  if (warp == 1 && ptx::elect()) init_barriers(p, s);
  if (!s.schedule.prepare(p, blockIdx.x / (MULTICAST * SPLIT_K))) return;  // the whole cluster does
  ptx::sync_block();
  // Blocks that multicast must not signal each other's barriers before they are ready. Weights need not wait for that.
  if (MULTICAST > 1) ptx::cluster_arrive();
  if (MULTICAST > 1 && warp != WARPS) ptx::cluster_wait();

  if (warp < WARPS) {
    if constexpr (CONSUMER_REGISTERS > PRODUCER_REGISTERS) ptx::claim_registers<CONSUMER_REGISTERS>();
    consume(p, s, warp);
  } else {
    if constexpr (CONSUMER_REGISTERS > PRODUCER_REGISTERS) ptx::release_registers<PRODUCER_REGISTERS>();
    if (warp == WARPS && ptx::elect()) produce_weights(p, s);
    if (warp == WARPS + 1 && ptx::elect()) produce_tokens(p, s);
    if (warp == WARPS + 2) produce_factors(p, s);
    if (warp == WARPS + 3) Mainloop::produce_scales(p, s);
    ptx::sync_warp();
    if (MULTICAST > 1 && warp == WARPS) ptx::cluster_wait();
    if (SPLIT_K > 1) sync_cluster();  // the consumers meet the cluster once, in the epilogue
  }
  if (MULTICAST * SPLIT_K > 1) sync_cluster();  // a peer may still be using this block's shared memory
}
