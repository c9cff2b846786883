// The order of a block's steps. Within a span of fields, one half of each comes before the other half of any,
// so that a warp loads and holds the words of only half a segment.
struct Step {
  static constexpr int SPAN = smaller(RUN_FIELDS, STAGE_FIELDS), PER_RUN = RUN_FIELDS * HALVES, PER_BLOCK = FIELDS * HALVES;
  int number, field, half;
  DEVICE Step(int number)
      : number(number), field(number / (SPAN * HALVES) * SPAN + number % SPAN), half(number / SPAN % HALVES) {}
};

// One warp's way through the ring. Each step's MMAs run beside the loads and the decoding of the next.
struct Consumer {
  using Operands = u32[OCTETS][2];
  using Results = MmaResult[ROW_TILES][OCTETS][4];

  const Params& p;
  const Weights& w;
  Ring& ring;
  const Tile tile;
  const Warp warp;
  const Decoder decode;
  const u32 lane = threadIdx.x % 32;
  Cursor at;
  u32 words[OCTETS][2][SEGMENTS];
  Group groups[OCTETS] = {};

  DEVICE Consumer(const Params& p, const Weights& w, Ring& ring, Tile tile, Warp warp)
      : p(p), w(w), ring(ring), tile(tile), warp(warp), decode(w) {}

  DEVICE Group group_of(int block, int field, int octet, u32 column) const {
    const u32 row = octet / OUT_OCTETS * OUT_CHANNELS + woven(octet % OUT_OCTETS, 0) + (warp.channel + woven(0, column));
    if (GROUPS_STAGED) return ring.groups[at.weights][field % WEIGHT_FIELDS / RUN_FIELDS][row];
    return fetch_group(w, weight_row(tile.channel, row), group_at(block, field * FIELD_K));
  }

  // Moves on to this step, and keeps the producer STAGES - 1 stages ahead of it.
  DEVICE void enter(Producer& producer, int block, Step step) {
    if (step.number % STAGE_STEPS == 0) {
      ptx::wait_for_copies<STAGES - 2>();
      ptx::sync_block();  // this stage has landed, and every warp has read all of the one that is refilled next
      at.advance(step.field);
    }
    if (step.field % Step::SPAN == 0) load_words(step);
    if (GROUP_K && step.number % Step::PER_RUN == 0) {
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) groups[octet] = group_of(block, step.field, octet, lane / 4);
    }
    producer.produce(block, step.number / STAGE_STEPS + STAGES - 1, step.number % STAGE_STEPS);
  }

  // Two octets at a time. ptxas drops the loads of segments that the span's fields do not use.
  DEVICE void load_words(Step step) {
    const u32 row = warp.channel + woven(0, lane % 8), lane_byte = 32 * warp.k + lane / 8 % 2 * 16;
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet += 2)
#pragma unroll
      for (int s = 0; s < SEGMENTS; ++s) {
        WeightPanel& panel = ring.weights[at.weights][octet / OUT_OCTETS];
        u32 loaded[4];
        ptx::load_matrices(loaded, panel.at(woven(octet % OUT_OCTETS, 0), row + woven(lane / 16, 0),
                                            s % WEIGHT_SEGMENTS * 64 + 32 * step.half, lane_byte));
#pragma unroll
        for (int i = 0; i < 4; ++i) words[octet + i / 2][i % 2][s] = loaded[i];
      }
  }

  DEVICE void decode_words(Operands& b, Step step) const {
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const Group group = in_half(groups[i / 2], step.half + warp.k);
      const u32 operand = decode(words[i / 2][i % 2], step.field, group);
      b[i / 2][i % 2] = {{ "scale_operand(operand, group)" if spec.scales_operands else "operand" }};
    }
  }

  DEVICE void load_tokens(u32 (&a)[4], int row_tile, Step step) const {
    const u32 byte = step.field % STAGE_FIELDS * 64 + 32 * step.half, lane_byte = 32 * warp.k + lane / 16 * 16;
    ptx::load_matrices(a, ring.tokens[at.tokens].at(16 * row_tile, warp.token + lane % 16, byte, lane_byte));
  }

  // A run's MMA results, and the scales of a lane's share of them. Those are read before their stage is refilled.
  struct Run {
    Results results;
    Group groups[OCTETS][2];
    u32 token_words[ROW_TILES][2];
  };

  DEVICE void start_run(Run& run, int block, int field) const {
    u32 own = lane;
    if (!GROUPS_STAGED || TOKENS_GROUPED) ptx::pin(own);  // or every scale's address would be held in registers
    run = {};
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) run.groups[i / 2][i % 2] = group_of(block, field, i / 2, own % 4 * 2 + i % 2);
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES * TOKENS_GROUPED; ++i) {
      const int token = smaller(tile.token + warp.token + 8 * i + own / 4, tile.end - 1);
      run.token_words[i / 2][i % 2] = *p.token_scales.group_word(token, group_at(block, field * FIELD_K));
    }
  }

  DEVICE void promote(RowTile& acc, const Run& run, int row_tile, int group) const {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float scale = group_scale(w, run.groups[octet][i % 2], group);
        if (TOKENS_GROUPED) scale *= p.token_scales.group_value(run.token_words[row_tile][i / 2], group);
        acc[octet][i] = fmaf(float(run.results[row_tile][octet][i]), scale, acc[octet][i]);
      }
  }

  // The last step loads one more from a stage that was never filled, and nothing uses it.
  DEVICE void run(Accumulators& acc, Producer& producer, int first_block, int end_block) {
    u32 a[ROW_TILES][4];
    Operands b[2];
    enter(producer, first_block, 0);
    decode_words(b[0], 0);
#pragma unroll
    for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) load_tokens(a[row_tile], row_tile, 0);

#pragma unroll 1
    for (int block = first_block; block < end_block; ++block) {
      Run run;
#pragma unroll
      for (int number = 0; number < Step::PER_BLOCK; ++number) {
        const Step step = number, next = (number + 1) % Step::PER_BLOCK;
        if (PROMOTES && number % Step::PER_RUN == 0) start_run(run, block, step.field);
        enter(producer, block + (next.number == 0), next);
#pragma unroll
        for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
#pragma unroll
          for (int octet = 0; octet < OCTETS; ++octet) {
            const u32 (&weights)[2] = b[number % 2][octet];
            ptx::mma<Operand>({{ "run.results" if spec.promotes else "acc" }}[row_tile][octet], a[row_tile], weights[0], weights[1]);
          }
          load_tokens(a[row_tile], row_tile, next);
          if (PROMOTES && next.number % Step::PER_RUN == 0)
            promote(acc[row_tile], run, row_tile, group_at(block, step.field * FIELD_K));
        }
        decode_words(b[next.number % 2], next);
      }
    }
  }
};
