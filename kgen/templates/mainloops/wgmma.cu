{% include "prelude.cuh" %}

{% include "mainloops/gemm.cuh" %}

// The frame of both Hopper mainloops. Blocks stay resident and walk the tiles. The last warpgroup
// feeds the others, one warp to a job:
//
//   weights ----> ring ---.
//   tokens -----> ring ---+--> WARPGROUPS consumers, each with ROW_TILES x 64 rows by COLUMNS of sums
//   factors ----> slot ---'
//
// A cluster is either a PAIR of tiles side by side that share their tokens, or one tile SPLIT along K.
constexpr int WARPGROUPS = {{ spec.warpgroups }};
constexpr int ROW_TILES = {{ spec.row_tiles }};
constexpr int COLUMNS = {{ spec.columns }};
constexpr bool ROWS_ARE_CHANNELS = {{ spec.decodes }};
constexpr int PAIR = {{ spec.pair }};
constexpr int SPLIT = {{ spec.split }};
constexpr int STEP_BLOCKS = {{ spec.blocks }};  // a stage of weights is one step along K
constexpr int WEIGHT_STAGES = {{ spec.weight_stages }};
constexpr int BOX_BYTES = {{ spec.box_bytes }};  // the width of one copy of weights, and of its swizzle
constexpr int STAGE_GROUPS = {{ spec.stage_groups }};  // rows of scales that travel with the weights
constexpr int STAGE_SLABS = {{ spec.slabs }};  // a stage of tokens, in slabs of 128 bytes of K
constexpr int STEP_SCALES = {{ spec.step_scales }};  // words that travel with the tokens
constexpr int TOKEN_STAGES = {{ spec.token_stages }};
constexpr int PIECE_COLUMNS = {{ spec.piece_columns }};  // a piece of output is 64 rows of these
constexpr int STAGING = {{ spec.staging }};  // pieces of output that a warpgroup can stage; 0 stores directly
constexpr bool OUT_MAPPED = {{ spec.out_mapped }};  // whether the copy engine can take them
constexpr int CONSUMER_REGISTERS = {{ spec.consumer_registers }};
constexpr int PRODUCER_REGISTERS = {{ spec.producer_registers }};

{% include "mainloops/wgmma/pipeline.cuh" %}

{% include "mainloops/wgmma/feeds.cuh" %}

{% include "mainloops/wgmma/" ~ spec.mainloop ~ ".cuh" %}

{% include "mainloops/wgmma/epilogue.cuh" %}

DEVICE void consume(const Params& p, Shared& s, int warp) {
  if (BORROWED) ptx::wait_for_inputs();
  Mainloop mainloop(p, s, warp);
  const Finish finish(p);
  Walk walk(p, s);
  Tile tile = walk.tile();
  ptx::wait_for_inputs();
  for (Cursor<1> factors; walk.more(); walk.next(), factors.advance()) {
    Sums sums = {};
    mainloop.run(sums, walk, tile);
    ptx::wait(s.factor_ring.full[0], factors.phase);
    Epilogue(p, s, finish, warp).store(sums, s.tile);
    tile = s.next_tile;
    ptx::arrive(s.factor_ring.empty[0]);
  }
  if (OUT_MAPPED && threadIdx.x % 128 == 0) ptx::wait_for_store_reads();
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ spec.resident }})
{% if spec.cluster > 1 %}
__cluster_dims__(PAIR * SPLIT, 1, 1)
{% endif %}
{{ spec.name }}(const __grid_constant__ Params p) {
  Shared& s = shared<Shared, DECODER_BYTES>();
  const int warp = ptx::shuffle(threadIdx.x / 32, 0);  // tells the compiler that it is uniform

  if (!p.paced) ptx::launch_dependents();
  if (warp == WARPS && ptx::elect()) {
    ptx::prefetch_map(p.weight_maps[0]);
    if (N % CHANNELS) ptx::prefetch_map(p.weight_maps[1]);
    ptx::prefetch_map(p.token_maps[0]);
    if (p.short_tokens) ptx::prefetch_map(p.token_maps[1]);
    if (OUT_MAPPED) ptx::prefetch_map(p.out_map);
  }
  if (warp == 1 && ptx::elect()) init_barriers(p, s);
  if (!s.schedule.prepare(p, blockIdx.x / (PAIR * SPLIT))) return;  // the whole cluster does
  ptx::sync_block();
  // A pair must not signal each other's barriers before they are ready. Weights need not wait for that.
  if (PAIR > 1) ptx::cluster_arrive();
  if (PAIR > 1 && warp != WARPS) ptx::cluster_wait();

  if (warp < WARPS) {
    if constexpr (CONSUMER_REGISTERS > PRODUCER_REGISTERS) ptx::claim_registers<CONSUMER_REGISTERS>();
    consume(p, s, warp);
  } else {
    if constexpr (CONSUMER_REGISTERS > PRODUCER_REGISTERS) ptx::release_registers<PRODUCER_REGISTERS>();
    if (warp == WARPS && ptx::elect()) feed_weights(p, s);
    if (warp == WARPS + 1 && ptx::elect()) feed_tokens(p, s);
    if (warp == WARPS + 2) feed_factors(p, s);
    if (warp == WARPS + 3) Mainloop::feed_scales(p, s);
    ptx::sync_warp();
    if (PAIR > 1 && warp == WARPS) ptx::cluster_wait();
    if (SPLIT > 1) sync_cluster();  // the consumers meet the cluster once, in the epilogue
  }
  if (PAIR * SPLIT > 1) sync_cluster();  // a peer may still be using this block's shared memory
}
