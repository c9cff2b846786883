constexpr int WEIGHT_SEGMENTS = SEGMENTS * WEIGHT_FIELDS / FIELDS;
constexpr int STAGE_GROUPS = GROUPS_STAGED ? ceil_div(WEIGHT_FIELDS, RUN_FIELDS) : 0;
using TokenPanel = Panel<TOKENS, STAGE_FIELDS, 1>;
using WeightPanel = Panel<OUT_CHANNELS, WEIGHT_SEGMENTS, WEAVE>;

struct Ring {
  TokenPanel tokens[STAGES];
  WeightPanel weights[WEIGHT_STAGES][PARTS];
  Group groups[WEIGHT_STAGES][larger(STAGE_GROUPS, 1)][GROUPS_STAGED ? CHANNELS : 1];
};

// A place in the ring. It starts on the stage before the first.
struct Cursor {
  u32 tokens = STAGES - 1, weights = WEIGHT_STAGES - 1;

  // To the stage that starts at this field of a block.
  DEVICE void advance(int field) {
    tokens = tokens == STAGES - 1 ? 0 : tokens + 1;
    if (field % WEIGHT_FIELDS == 0) weights = weights == WEIGHT_STAGES - 1 ? 0 : weights + 1;
  }
};

// Fills the ring. Each step starts a share of a stage's copies: all at once, they would hold up the ldmatrix behind them.
struct Producer {
  static constexpr int SHARES = STAGES > 2 ? STAGE_STEPS : ceil_div(STAGE_STEPS, 2);  // two stages leave no slack
  const Params& p;
  const Weights& w;
  Ring& ring;
  const int channel, token_rows, weight_rows, end_block;
  const u8* const own_tokens;
  const u8* const own_weights;
  Cursor at;

  DEVICE Producer(const Params& p, const Weights& w, Ring& ring, Tile tile, int end_block)
      : p(p), w(w), ring(ring), channel(tile.channel), token_rows(smaller(TOKENS, tile.end - tile.token)),
        weight_rows(OUT_N % OUT_CHANNELS ? smaller(OUT_CHANNELS, OUT_N - channel) : OUT_CHANNELS), end_block(end_block),
        own_tokens(p.x + (Schedule::first_token(p, tile) + TokenPanel::own_row()) * p.x_pitch + TokenPanel::own_byte()),
        own_weights(w.codes + i64(channel + WeightPanel::own_row()) * WEIGHT_ROW_BYTES + WeightPanel::own_byte()) {}

  DEVICE void copy_tokens(int block, int field, int share) const {
#pragma unroll
    for (int i = share; i < TokenPanel::COPIES; i += SHARES)
      ring.tokens[at.tokens].copy<TOKEN_ROW_BYTES, TOKEN_ROW_BYTES == BLOCKS * FIELDS * 64>(
          i, block < end_block, own_tokens, p.x_pitch, (block * FIELDS + field) * 64, token_rows);
  }

{% if spec.copies_weights %}
  DEVICE void copy_weights(int block, int field, int share) const {
#pragma unroll
    for (int i = share; i < PARTS * WeightPanel::COPIES; i += SHARES) {
      const u8* own = own_weights + i64(i % PARTS) * OUT_N * WEIGHT_ROW_BYTES;
      ring.weights[at.weights][i % PARTS].copy<WEIGHT_ROW_BYTES, WEIGHT_ROW_BYTES == BLOCKS * BLOCK_BYTES>(
          i / PARTS, block < end_block, own, WEIGHT_ROW_BYTES, block * BLOCK_BYTES + field * 64, weight_rows);
    }
  }
{% else %}
  // No copy can take this layout, so its loader brings it through registers.
  DEVICE void copy_weights(int block, int field, int share) const {
    if (share > 0 || block >= end_block) return;
    const int t = threadIdx.x % 4;
#pragma unroll 1
    for (u32 row = threadIdx.x / 4; row < CHANNELS; row += THREADS / 4) {
      RowWords words;
      words.fetch(RowWords::lane_start(w.codes, weight_row(channel, row), t), block, t);
#pragma unroll
      for (int s = 0; s < WEIGHT_SEGMENTS; ++s) {
        u8* to = ring.weights[at.weights][row / OUT_CHANNELS].at(0, row % OUT_CHANNELS, 64 * s, 16 * t);
        *reinterpret_cast<Chunk*>(to) = words.segments[field + s];
      }
    }
  }
{% endif %}

  // Word by word, since the second part's groups may start anywhere.
  DEVICE void copy_groups(int block, int field) const {
    constexpr u32 WORDS = larger(sizeof(Group) / 4, 1);
#pragma unroll
    for (u32 first = 0; first < CHANNELS * WORDS; first += THREADS) {
      const u32 word = first + threadIdx.x;
      const bool wanted = block < end_block && (first + THREADS <= CHANNELS * WORDS || word < CHANNELS * WORDS);
      const u32* own = reinterpret_cast<const u32*>(w.groups) + weight_row(channel, word / WORDS) * WORDS + word % WORDS;
#pragma unroll
      for (int run = 0; run < STAGE_GROUPS; ++run) {
        const u64 group = group_at(block, (field + run * RUN_FIELDS) * FIELD_K);
        ptx::copy_word_if(wanted, reinterpret_cast<u32*>(ring.groups[at.weights][run]) + word, own + group * GROUP_PITCH * WORDS);
      }
    }
  }

  // One share of the stage that is `stage` after the start of `block`.
  DEVICE void produce(int block, int stage, int share) {
    const int field = stage * STAGE_FIELDS % FIELDS;
    block += stage * STAGE_FIELDS / FIELDS;
    if (share >= SHARES) return;
    if (share == 0) at.advance(field);
    if (field % WEIGHT_FIELDS == 0) {
      if (GROUPS_STAGED && share == 0) copy_groups(block, field);
      copy_weights(block, field, share);
    }
    copy_tokens(block, field, share);
    if (share == SHARES - 1) ptx::commit_copies();
  }

  DEVICE void start(int block) {
#pragma unroll
    for (int i = 0; i < (STAGES - 1) * SHARES; ++i) produce(block, i / SHARES, i % SHARES);
  }
};
