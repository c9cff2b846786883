constexpr int WEIGHT_SEGMENTS = SEGMENTS * WEIGHT_FIELDS / FIELDS;
constexpr int STAGE_GROUPS = ceil_div(WEIGHT_FIELDS, RUN_FIELDS);  // they travel with the weights, if each row has its own
using TokenPanel = Panel<TOKENS, STAGE_FIELDS, 1>;
using WeightPanel = Panel<OUT_CHANNELS, WEIGHT_SEGMENTS, WEAVE>;

struct WeightStage {
  WeightPanel parts[PARTS];
{% if weights.grouped %}
  Group groups[STAGE_GROUPS][CHANNELS];
{% endif %}
};

struct Ring {
  TokenPanel tokens[STAGES];
  WeightStage weights[WEIGHT_STAGES];
};

// The stage that is being read, and the one before, which is being refilled. It starts just before the first.
template <class Stage, int COUNT> struct Cursor {
  static constexpr u32 LAST = (COUNT - 1) * sizeof(Stage);
  Stage* const stages;
  // In bytes. blockIdx.y is 0, but a compiler that knew where each block of K starts would hold every address.
  u32 now = LAST + blockIdx.y, before = 0;

  DEVICE u32 after() const { return now == LAST ? 0 : now + u32(sizeof(Stage)); }
  DEVICE void advance() { before = now, now = after(); }
  DEVICE Stage& at(u32 offset) const { return *reinterpret_cast<Stage*>(reinterpret_cast<u8*>(stages) + offset); }
  DEVICE Stage& read() const { return at(now); }
  DEVICE Stage& next() const { return at(after()); }
  DEVICE Stage& refilled() const { return at(before); }
};

// Fills the ring. It keeps this thread's addresses in the block of K that is being multiplied, so that those of a
// stage ahead are at constant distances. A stage's copies start in SHARES, one with each step.
struct Producer {
  static constexpr int SHARES = {{ spec.shares }};
  const Params& p;
  const Weights& w;
  const int channel, token_rows, weight_rows;
  int block, blocks_left;
  const u8 *tokens, *weights;

  DEVICE Producer(const Params& p, const Weights& w, Tile tile, int first_block, int end_block)
      : p(p), w(w), channel(tile.channel), token_rows(smaller(TOKENS, tile.end - tile.token)),
        weight_rows(OUT_N % OUT_CHANNELS ? smaller(OUT_CHANNELS, OUT_N - channel) : OUT_CHANNELS),
        block(first_block), blocks_left(end_block - first_block),
        tokens(p.x + (Schedule::first_token(p, tile) + TokenPanel::own_row()) * p.x_pitch + TokenPanel::own_byte()),
        weights(w.codes + i64(channel + WeightPanel::own_row()) * WEIGHT_ROW_BYTES + WeightPanel::own_byte()) {
    move_on(first_block);
  }

  // Unless they are pinned, the compiler keeps an address for every copy, and spills.
  DEVICE void move_on(u32 blocks) {
    tokens += blocks * FIELDS * 64, weights += blocks * BLOCK_BYTES;
    ptx::pin_global(tokens);
    ptx::pin_global(weights);
  }
  DEVICE void next_block() {
    ++block, --blocks_left;
    ptx::pin(block);
    move_on(1);
  }

  // These start at a field of the block that is `ahead` of this one.
  DEVICE void copy_tokens(TokenPanel& to, int ahead, int field, int share) const {
    const int offset = (ahead * FIELDS + field) * 64;
#pragma unroll
    for (int i = share; i < TokenPanel::COPIES; i += SHARES)
      to.copy<TOKEN_ROW_BYTES, TOKEN_ROW_BYTES == BLOCKS * FIELDS * 64>(
          i, ahead < blocks_left, tokens + offset, p.x_pitch, block * FIELDS * 64 + offset, token_rows);
  }

{% if not spec.relays_weights %}
  DEVICE void copy_weights(WeightStage& to, int ahead, int field, int share) const {
    const int offset = ahead * BLOCK_BYTES + field * 64;
#pragma unroll
    for (int i = share; i < PARTS * WeightPanel::COPIES; i += SHARES) {
      const u8* own = weights + i64(i % PARTS) * OUT_N * WEIGHT_ROW_BYTES + offset;
      to.parts[i % PARTS].copy<WEIGHT_ROW_BYTES, WEIGHT_ROW_BYTES == BLOCKS * BLOCK_BYTES>(
          i / PARTS, ahead < blocks_left, own, WEIGHT_ROW_BYTES, block * BLOCK_BYTES + offset, weight_rows);
    }
  }
  DEVICE void relay(WeightStage&, int, bool, bool) {}
{% else %}
  DEVICE void copy_weights(WeightStage&, int, int, int) const {}

  // No copy can take this layout, so its loader brings a block through registers. A block's MMAs hide the wait.
  static constexpr int PASS_ROWS = THREADS / 4, PASSES = ceil_div(CHANNELS, PASS_ROWS);
  RowWords held[PASSES];

  DEVICE void relay(WeightStage& to, int ahead, bool fetches, bool stores) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 row = smaller(pass * PASS_ROWS + threadIdx.x % THREADS / 4, CHANNELS - 1);
      if (fetches)
        held[pass].fetch(RowWords::lane_start(w.codes, weight_row(channel, row), t), smaller(block + ahead, BLOCKS - 1), t);
      if (!stores || pass * PASS_ROWS + threadIdx.x % THREADS / 4 >= CHANNELS) continue;
#pragma unroll
      for (int s = 0; s < SEGMENTS; ++s) {
        u8* chunk = to.parts[row / OUT_CHANNELS].at(0, row % OUT_CHANNELS, 64 * s, 16 * t);
        *reinterpret_cast<Chunk*>(chunk) = held[pass].segments[s];
      }
    }
  }
{% endif %}

{% if weights.grouped %}
  // In whole chunks, unless the second part's groups could start anywhere.
  DEVICE void copy_groups(WeightStage& to, int ahead, int field) const {
    constexpr u32 UNIT = 16 % sizeof(Group) || (PARTS > 1 && OUT_N % 4) ? 4 : 16;
    constexpr u32 RUN_BYTES = sizeof(to.groups[0]), PITCH = GROUP_PITCH * sizeof(Group);
#pragma unroll
    for (u32 first = 0; first < sizeof(to.groups); first += THREADS * UNIT) {
      const u32 byte = first + threadIdx.x % THREADS * UNIT, run = STAGE_GROUPS == 1 ? 0 : byte / RUN_BYTES;
      const u32 along = byte % RUN_BYTES, row = weight_row(channel, along / sizeof(Group));
      const u8* from = w.groups + (row * u32(sizeof(Group)) + along % u32(sizeof(Group))) / UNIT * UNIT;
      from += u64(group_within(block + ahead, field + run * RUN_FIELDS)) * PITCH;
      const bool wanted = ahead < blocks_left && byte < sizeof(to.groups);
      if constexpr (UNIT == 16) ptx::copy_chunk_if(wanted, reinterpret_cast<u8*>(to.groups) + byte, from);
      else ptx::copy_word_if(wanted, reinterpret_cast<u8*>(to.groups) + byte, from);
    }
  }
{% else %}
  DEVICE void copy_groups(WeightStage&, int, int) const {}
{% endif %}

  // One share of the stage that is `stage` after the start of this block.
  DEVICE void produce(TokenPanel& to_tokens, WeightStage& to_weights, int stage, int share) const {
    const int ahead = stage * STAGE_FIELDS / FIELDS, field = stage * STAGE_FIELDS % FIELDS;
    if (share >= SHARES) return;
    if (field % WEIGHT_FIELDS == 0) {
      if (share == 0) copy_groups(to_weights, ahead, field);
      copy_weights(to_weights, ahead, field, share);
    }
    copy_tokens(to_tokens, ahead, field, share);
    if (share == SHARES - 1) ptx::commit_copies();
  }

  DEVICE void start(Ring& ring) {
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage)
#pragma unroll
      for (int share = 0; share < SHARES; ++share)
        produce(ring.tokens[stage], ring.weights[stage * STAGE_FIELDS / WEIGHT_FIELDS], stage, share);
    relay(ring.weights[0], 0, true, true);
  }
};
