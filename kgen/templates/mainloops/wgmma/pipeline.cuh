constexpr int WARPS = 4 * WARPGROUPS;  // of consumers
constexpr int STEPS = ceil_div(BLOCKS, STEP_BLOCKS);
constexpr int STEP_BYTES = STEP_BLOCKS * BLOCK_BYTES;
constexpr int STEP_ATOMS = STEP_BLOCKS * FIELDS / 2;
constexpr int BOXES = STEP_BYTES / BOX_BYTES;
constexpr int ROW_PARTS = ROWS_ARE_CHANNELS ? PARTS : 1;  // the epilogue joins either rows or columns
constexpr int OUT_COLUMNS = COLUMNS * ROW_PARTS / PARTS;
constexpr int PIECE_ROWS = 64 / ROW_PARTS;
constexpr int PIECE_BYTES = PIECE_ROWS * PIECE_COLUMNS * 2;

using Accumulators = Accumulator[ROW_TILES][COLUMNS / 2];

template <int STAGES> struct Ring {
  Barrier full[STAGES], empty[STAGES];

  DEVICE void init(int writers, int readers) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      ptx::init_barrier(full[stage], writers);
      ptx::init_barrier(empty[stage], readers);
    }
  }
};

template <int STAGES> struct Cursor {
  int stage = 0, phase = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct alignas(8) ChannelFactors { float scale, bias; };

// The swizzled tiles come first: each must start on a multiple of 1024 bytes.
struct Shared {
  u8 tokens[TOKEN_STAGES][STAGE_ATOMS][TOKENS * 128];
  u8 weights[WEIGHT_STAGES][BOXES][CHANNELS * BOX_BYTES];
  alignas(16) u8 staging[larger(WARPGROUPS * STAGING * PIECE_BYTES, 16)];
  alignas(16) Group groups[STAGE_GROUPS ? WEIGHT_STAGES * STAGE_GROUPS * CHANNELS : 1];
  alignas(16) float step_scales[TOKEN_STAGES][larger(STEP_SCALES, 1)];
  alignas(16) float token_factors[TOKENS];
  ChannelFactors channel_factors[CHANNELS];
  alignas(16) Tile tile, next_tile;  // sent with the factors: the tensor cores would idle while a consumer found them
  Ring<TOKEN_STAGES> token_ring;
{% if spec.decodes %}
  Ring<WEIGHT_STAGES> own_weight_ring;
  DEVICE auto& weight_ring() { return own_weight_ring; }
{% else %}
  DEVICE auto& weight_ring() { return token_ring; }  // wgmma reads both operands together
{% endif %}
  Ring<1> factor_ring;
  Schedule schedule;
};

// Whether one lane can send a step's scales, which the usual layout allows. Any other takes a whole warp.
DEVICE bool scales_go_in_bulk(const Params& p) {
  const Strided& tokens = p.token_scales;
  const bool aligned = (reinterpret_cast<u64>(tokens.data) | tokens.group_stride) % 16 == 0;
  const bool dense = tokens.type == Strided::F32 && tokens.stride == 4;
  return p.w.scales.type != Strided::UE8M0 && (!TOKENS_GROUPED || (aligned && dense));
}

DEVICE void init_barriers(const Params& p, Shared& s) {
  constexpr int TOKEN_READERS = WARPS * (32 + MULTICAST - 1);
  const int scale_writers = !STEP_SCALES ? 0 : scales_go_in_bulk(p) ? 1 : 32;
  if (ROWS_ARE_CHANNELS) s.weight_ring().init(1, 32 * WARPS);
  s.token_ring.init((ROWS_ARE_CHANNELS ? 1 : 2) + scale_writers, TOKEN_READERS);
  s.factor_ring.init(32, 32 * WARPS);
  ptx::fence_barrier_init();
}

DEVICE void sync_cluster() {
  ptx::cluster_arrive();
  ptx::cluster_wait();
}

// A consumer's place in the token ring. wgmma reads a stage well after it is issued, so a stage is
// released only once the next is under way.
struct TokenReader : Cursor<TOKEN_STAGES> {
  Shared& s;
  int held = -1;  // the stage that is still to be released, if any

  DEVICE explicit TokenReader(Shared& s) : s(s) {}
  DEVICE void await() const { ptx::wait(s.token_ring.full[stage], phase); }
  // Every lane arrives for its own reads, which costs no more than one would.
  // Under multicast the other block writes here too.
  DEVICE void release_last() {
    if (held < 0) return;
    ptx::arrive(s.token_ring.empty[held]);
    if (MULTICAST > 1 && ptx::elect()) ptx::arrive_in(blockIdx.x % 2 ^ 1, s.token_ring.empty[held]);
    held = -1;
  }
  DEVICE void next() {
    held = stage;
    advance();
  }
};

// Where byte `column` of `row` lies in a tile whose rows are WIDTH bytes, as TMA swizzles it.
template <int WIDTH> DEVICE u32 swizzled(u32 row, u32 column) {
  return row * WIDTH + (column ^ (row * WIDTH / 128 % (WIDTH / 16) * 16));
}

// The tile's row behind row `within` of a warp's 16, which start at `first`. A lane holds rows g and g + 8,
// so these are the two parts of one output, if it has two.
DEVICE int tile_row(u32 first, u32 within) {
  return ROW_PARTS == 1 ? first + within : first / 2 + within % 8 + within / 8 * OUT_CHANNELS;
}

// How wgmma finds a tile with rows of 128 bytes. Adding 2 moves 32 bytes along K.
DEVICE u64 descriptor(const void* tile) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(1024 >> 4) << 32;
  return SWIZZLE_128 | EIGHT_ROWS_APART | (ptx::shared_address(tile) & 0x3FFFF) >> 4;
}

template <class T> DEVICE void pin_all(T& value) { ptx::pin(value); }
template <class T, int COUNT> DEVICE void pin_all(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin_all(values[i]);
}

// This block's tiles, and its steps along K in each. Every warp walks them alike.
struct Walk {
  const Params& p;
  const Schedule& schedule;
  int index, count, first_step, end_step;

  DEVICE Walk(const Params& p, const Shared& s)
      : p(p), schedule(s.schedule), index(blockIdx.x / (MULTICAST * SPLIT_K)), count(schedule.count(p)),
{% if spec.slices %}
        first_step(blockIdx.x % SPLIT_K * OWN_SLICES * SLICE_STEPS), end_step(smaller(first_step + OWN_SLICES * SLICE_STEPS, STEPS)) {}
{% else %}
        first_step(blockIdx.x % SPLIT_K * STEPS / SPLIT_K), end_step((blockIdx.x % SPLIT_K + 1) * STEPS / SPLIT_K) {}
{% endif %}

  DEVICE bool more() const { return index < count; }
  // A split-K cluster reduces in the rings' memory, so it takes one tile only.
  DEVICE void next() { index = SPLIT_K > 1 ? count : index + gridDim.x / MULTICAST; }
  DEVICE Tile tile() const {
    Tile own = schedule.at(p, index);
    own.channel += blockIdx.x % MULTICAST * OUT_CHANNELS;
    return own;
  }
};
