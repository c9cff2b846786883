{% include "prelude.cuh" %}

{% include "gemm.cuh" %}

// The mma.sync mainloop. Weights are operand A and go straight from global memory to registers;
// tokens are operand B and wait in shared memory.
//
//                  K, in blocks
//             | 0 | 1 | 2 | 0 | 1 | 2 | ...     A round is one block for each of WARPS_K warps, and a
//   CHANNELS  | 3 | 4 | 5 | 3 | 4 | 5 | ...     warp keeps DEPTH rounds in flight. Its block is ROW_TILES
//             '-- round --'                     tiles of 16 rows high. Warps add up their sums at the end.
constexpr int ROW_TILES = {{ spec.row_tiles }};
constexpr int WARPS_K = {{ spec.warps_k }};
constexpr int DEPTH = {{ spec.depth }};
constexpr int STAGES = {{ spec.stages }};  // of tokens: 1 holds all of K; otherwise each holds DEPTH rounds
constexpr int OCTETS = ceil_div(TOKENS, 8);
constexpr int ROUNDS = ceil_div(BLOCKS, WARPS_K);
constexpr int LAPS = ceil_div(ROUNDS, DEPTH);
constexpr int STAGE_BLOCKS = STAGES == 1 ? BLOCKS : DEPTH * WARPS_K;
constexpr int STAGE_BYTES = STAGE_BLOCKS * FIELDS * 64;
constexpr int RUN_FIELDS = GROUP_K ? smaller(GROUP_K / FIELD_K, FIELDS) : FIELDS;  // fields under one scale
constexpr int RUN_K = RUN_FIELDS * FIELD_K;
constexpr int RUNS = FIELDS / RUN_FIELDS;

struct Shared {
  // Both paddings keep a warp's accesses in different banks.
  alignas(16) u8 tokens[STAGES][TOKENS][STAGE_BYTES + 64];
  Sum sums[WARPS_K][TOKENS][CHANNELS + 4];
  float token_scales[TOKENS][TOKENS_GROUPED ? GROUPS : 1];
  float scratch[THREADS / 32];
};

{% include "weights/" ~ layer.loader ~ ".cuh" %}

{% if spec.fused %}
{% include "prepare/" ~ layer.preparation ~ ".cuh" %}

{% endif %}
{% include "tokens/" ~ (layer.preparation if spec.fused else "copy") ~ ".cuh" %}

// A lane's two rows of each tile.
struct LaneRows {
  int first_channel;
  const u8* starts[2 * ROW_TILES];

  DEVICE LaneRows(const Params& p, int first_channel) : first_channel(first_channel) {
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row)
      starts[row] = RowWords::lane_start(p.w.codes, channel(row), threadIdx.x % 4);
  }
  DEVICE int channel(int row) const { return real_channel(first_channel + 8 * row); }
};

// A lane's share of one block.
struct BlockWords {
  RowWords rows[ROW_TILES][2];
  Group groups[ROW_TILES][2][RUNS];

  DEVICE void fetch(const Params& p, const LaneRows& lane, u32 block) {
    if (block >= BLOCKS) return;
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; ++row) {
      rows[row / 2][row % 2].fetch(lane.starts[row], block, threadIdx.x % 4);
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
        groups[row / 2][row % 2][run] = fetch_group(p, lane.channel(row), group_at(block, run * RUN_K));
    }
  }
};

// Weights that may not be loaded before the wait can still be brought as far as L2.
DEVICE void prefetch_weights(const Params& p, Tile tile, int warp) {
  constexpr int LAP_BYTES = DEPTH * WARPS_K * BLOCK_BYTES, SHARE = 65536 / CHANNELS / 128 * 128;
  constexpr int BYTES = smaller(larger(LAP_BYTES, SHARE), WEIGHT_ROW_BYTES);
  if (!WEIGHTS_ALIGNED || !ptx::elect()) return;
#pragma unroll 1
  for (int channel = tile.channel + warp; channel < smaller(tile.channel + CHANNELS, N); channel += THREADS / 32)
    ptx::prefetch_l2(p.w.codes + i64(channel) * WEIGHT_ROW_BYTES, BYTES);
}

using Sums = Sum[ROW_TILES][OCTETS][4];

// Lane t holds bytes 16 t to 16 t + 15 of the field in both operands. That is not the order mma.sync
// defines, but a sum does not mind as long as both agree.
DEVICE void multiply_field(Sums& sums, const BlockWords& w, const Decoder& decode, int field,
                           const u8* const (&tokens)[OCTETS], int offset) {
  Chunk b[OCTETS];
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
    b[octet] = *reinterpret_cast<const Chunk*>(tokens[octet] + offset + 64 * field);
#pragma unroll
  for (int word = 0; word < 4; word += 2)
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      u32 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Group group = in_half(w.groups[tile][i % 2][field / RUN_FIELDS], threadIdx.x % 4 / 2);
        a[i] = w.rows[tile][i % 2].operand(decode, field, word + i / 2, group);
      }
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet)
        ptx::mma<Operand>(sums[tile][octet], a, b[octet].words[word], b[octet].words[word + 1]);
    }
}

// sums += partial * the group's scales, in float32.
DEVICE void promote(const Params& p, const Shared& s, Sums& sums, const Sums& partial, const BlockWords& w, int run,
                    int group, int rows) {
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float scale = group_scale(p, w.groups[tile][i / 2][run], group);
        const int token = smaller(8 * octet + threadIdx.x % 4 * 2 + i % 2, rows - 1);
        if (TOKENS_GROUPED) scale *= s.token_scales[token][group];
        sums[tile][octet][i] = fmaf(partial[tile][octet][i], scale, sums[tile][octet][i]);
      }
}

DEVICE void share_sums(Sum (&to)[TOKENS][CHANNELS + 4], const Sums& sums, int first_row) {
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * octet + threadIdx.x % 4 * 2 + i % 2;
        if (token < TOKENS) to[token][first_row + 16 * tile + i / 2 * 8] = sums[tile][octet][i];
      }
}

extern "C" __global__ void __launch_bounds__(THREADS, {{ spec.resident }})
{{ spec.name }}(const __grid_constant__ Params p) {
  Shared& s = shared<Shared>();
  const u32 warp = ptx::shuffle(threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int warp_k = ptx::shuffle(warp % WARPS_K, 0), first_row = warp / WARPS_K * 16 * ROW_TILES + g;
  const Tile tile = tile_at(blockIdx.x, p.m);
  const int rows = smaller(TOKENS, p.m - tile.token);
  const int own_row = threadIdx.x % CHANNELS, own_channel = real_channel(tile.channel + own_row);

  ptx::launch_dependents();
  if (threadIdx.x < CHANNELS) {
    if (Finish::CHANNELS_SCALED) p.w.scales.prefetch(Finish::scale_index(own_channel));
    p.bias.prefetch(own_channel);
  }
  if (!p.w.settled) {
    prefetch_weights(p, tile, warp);
    ptx::wait_for_inputs();
  }
  const LaneRows lane(p, tile.channel + first_row);
  BlockWords ring[DEPTH];
#pragma unroll
  for (int d = 0; d < DEPTH; ++d) ring[d].fetch(p, lane, d * WARPS_K + warp_k);
  const Decoder decode(p.w);
  const Finish finish(p);
  Tokens feed(p, s, tile.token, rows);
  ptx::wait_for_inputs();

  const auto channel_scale = fetch_channel_scale(p, own_channel);
  const auto bias = p.bias.fetch(own_channel, Strided::MINUS_ZERO);
  feed.start();

  const u8* tokens[OCTETS];
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
    tokens[octet] = s.tokens[0][smaller(8 * octet + g, rows - 1)] + 16 * t;

  Sums sums = {};
#pragma unroll 1
  for (int lap = 0; lap < LAPS; ++lap) {
    feed.await(lap);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      const int block = (lap * DEPTH + d) * WARPS_K + warp_k;
      if (block >= BLOCKS) break;  // also keeps ptxas from starting several blocks at once, and spilling
      const int within_stage = STAGES == 1 ? block : d * WARPS_K + warp_k;
      const int offset = lap % STAGES * sizeof(s.tokens[0]) + within_stage * FIELDS * 64;
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        Sums partial = {};
#pragma unroll
        for (int field = run * RUN_FIELDS; field < (run + 1) * RUN_FIELDS; ++field)
          multiply_field(PROMOTED ? partial : sums, ring[d], decode, field, tokens, offset);
        if (PROMOTED) promote(p, s, sums, partial, ring[d], run, group_at(block, run * RUN_K), rows);
      }
      if (ROUNDS > DEPTH) ring[d].fetch(p, lane, block + DEPTH * WARPS_K);
    }
  }

  share_sums(s.sums[warp_k], sums, first_row);
  feed.publish_scales();
  ptx::sync_block();

  if (tile.channel + own_row >= N) return;
  for (int token = threadIdx.x / CHANNELS; token < rows; token += THREADS / CHANNELS) {
    Sum sum = s.sums[0][token][own_row];
#pragma unroll
    for (int other = 1; other < WARPS_K; ++other) sum += s.sums[other][token][own_row];
    const float token_scale = TOKENS_SCALED ? s.token_scales[token][0] : 1.f;
    store_output(p, tile.token + token, own_channel,
                 finish(Decoder::total(sum), token_scale, channel_scale.value()) + bias.value());
  }
}
