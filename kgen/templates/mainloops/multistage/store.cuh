// Partial results keep the order of their fragments, so each warp's accesses are contiguous.
struct alignas(16) Quad { Accumulator values[4]; };
constexpr int TILE_THREADS = THREADS / WARPS_K;
constexpr int ROW_TILE_QUADS = OCTETS * TILE_THREADS;

DEVICE void put_partials(Quad* own, const RowTile& acc) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
    own[octet * TILE_THREADS] = {acc[octet][0], acc[octet][1], acc[octet][2], acc[octet][3]};
}

DEVICE void add_quad(Accumulator (&acc)[4], Quad quad) {
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += quad.values[i];
}

DEVICE void add_partials(RowTile& acc, const Quad* own) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) add_quad(acc[octet], own[octet * TILE_THREADS]);
}

// What the epilogue applies to a tile.
struct alignas(16) Factors {
  float scales[CHANNELS], biases[CHANNELS], tokens[TOKENS];
};

// A thread's share of them, on its way.
struct PendingFactors {
  static constexpr int PASSES = ceil_div(larger(CHANNELS, TOKENS), THREADS);
  Strided::Pending scales[PASSES], biases[PASSES], tokens[PASSES] = {};

  DEVICE PendingFactors(const Params& p, Tile tile) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int i = pass * THREADS + threadIdx.x, row = weight_row(tile.channel, smaller(i, CHANNELS - 1));
      scales[pass] = fetch_channel_scale(weights_of(p, tile.expert), row);
      biases[pass] = p.bias.of(tile.expert).fetch(row, Strided::MINUS_ZERO);
      if (TOKENS_SCALED) tokens[pass] = p.token_scales.fetch(smaller(tile.token + i, tile.end - 1));
    }
  }

  DEVICE void publish(Factors& to) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int i = pass * THREADS + threadIdx.x;
      if (i < CHANNELS) to.scales[i] = scales[pass].value(), to.biases[i] = biases[pass].value();
      if (TOKENS_SCALED && i < TOKENS) to.tokens[i] = tokens[pass].value();
    }
  }
};

DEVICE bool has_tokens(Tile tile, Warp warp, int row_tile) { return int(warp.token) + 16 * row_tile < tile.end - tile.token; }

// Straight from registers: the weave gives a lane 2 WEAVE neighbouring outputs, and all the parts of each.
DEVICE void store(const Params& p, const Factors& factors, const Scaling& scaling, const RowTile& acc, Tile tile,
                  Warp warp, int row_tile) {
  constexpr int WIDTH = {{ spec.out_alignment }} / sizeof(Out);
  struct alignas(WIDTH * sizeof(Out)) Vector { Out values[WIDTH]; };
  const u32 lane = threadIdx.x % 32, own_channel = warp.channel + woven(0, lane % 4 * 2);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = warp.token + 16 * row_tile + 8 * half + lane / 4;
    const float token_scale = TOKENS_SCALED ? factors.tokens[token] : 1.f;
    Out* out = p.out + (tile.token + token) * p.out_pitch + (tile.channel + own_channel);
#pragma unroll
    for (int first = 0; first < 2 * OUT_OCTETS; first += WIDTH) {
      const int offset = woven(first / 2, first % 2), channel = tile.channel + own_channel + offset;
      Vector vector;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        float parts[PARTS];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          const int row = part * OUT_CHANNELS + own_channel + offset + i;
          const Accumulator total = acc[part * OUT_OCTETS + (first + i) / 2][2 * half + (first + i) % 2];
          parts[part] = scaling(Decoder::total(total), token_scale, factors.scales[row]) + factors.biases[row];
        }
        vector.values[i] = rounded(epilogue(parts));
      }
      if (token < tile.end - tile.token && real_channel(channel) == channel) *reinterpret_cast<Vector*>(out + offset) = vector;
    }
  }
}
