// Scales a tile's sums and stores them. A quad is a lane's four sums in one 16 x 8 patch:
// two neighbouring columns in row g, then the same in row g + 8.
struct Epilogue {
  static constexpr int TILE_QUADS = COLUMNS / 8, WARP_QUADS = ROW_TILES * TILE_QUADS;
  const Params& p;
  Shared& s;
  const Finish finish;
  const int warp;

  // Where sum i of a warp's quad lies within the block's tile.
  static DEVICE Tile place(int warp, int quad, int i) {
    const int row = (warp / 4 * ROW_TILES + quad / TILE_QUADS) * 64 + warp % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 * 8;
    const int column = quad % TILE_QUADS * 8 + threadIdx.x % 4 * 2 + i % 2;
    return ROWS_ARE_CHANNELS ? Tile{column, row} : Tile{row, column};
  }
  static DEVICE Sum sum_at(const Sums& sums, int quad, int i) { return sums[quad / TILE_QUADS][quad % TILE_QUADS * 4 + i]; }

  DEVICE float value(Sum sum, Tile at) const {
    const ChannelFactors channel = s.channel_factors[at.channel];
    return finish(Decoder::total(sum), s.token_factors[at.token], channel.scale) + channel.bias;
  }
  DEVICE void store_one(Sum sum, Tile corner, Tile at) const {
    const int token = corner.token + at.token, channel = corner.channel + at.channel;
    if (token < p.m && real_channel(channel) == channel) store_output(p, token, channel, value(sum, at));
  }

{% if spec.split > 1 %}
  // Quads are dealt round the cluster. Each block adds up its own in rank order, so the bits repeat.
  DEVICE void store(const Sums& sums, Tile corner) const {
    constexpr int QUADS = WARPS * WARP_QUADS;
    using Inbox = Chunk[ceil_div(QUADS, SPLIT)][SPLIT][32];
    static_assert(sizeof(Inbox) <= sizeof(s.tokens) + sizeof(s.weights));
    Inbox& inbox = shared<Inbox>();
    const int rank = blockIdx.x % SPLIT, lane = threadIdx.x % 32, owned = ceil_div(QUADS - rank, SPLIT);

    if (threadIdx.x == 0) ptx::arrive_expecting(s.inbox_full, owned * sizeof(inbox[0]));
    sync_cluster();  // every block is done with its rings, which now become its inbox
#pragma unroll
    for (int quad = 0; quad < WARP_QUADS; ++quad) {
      const u32 index = quad * WARPS + warp;
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) chunk.words[i] = to_bits(sum_at(sums, quad, i));
      ptx::send(index % SPLIT, &inbox[index / SPLIT][rank][lane], chunk, s.inbox_full);
    }
    ptx::wait(s.inbox_full, 0);
#pragma unroll 2
    for (int slot = warp; slot < owned; slot += WARPS) {
      const u32 index = slot * SPLIT + rank;
      Sum total[4] = {};
#pragma unroll
      for (int from = 0; from < SPLIT; ++from) {
        const Chunk chunk = inbox[slot][from][lane];
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += from_bits<Sum>(chunk.words[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) store_one(total[i], corner, place(index % WARPS, index / WARPS, i));
    }
  }
{% elif spec.staging %}
  // A warpgroup lays its output down as pieces with one token to a row, and the copy engine takes them
  // away, clipping the edges, while the next tile is under way.
  DEVICE void stage_piece(u8* buffer, const Sums& sums, int piece) const {
    const int lane = threadIdx.x % 32, side = lane / 8 % 2;
#pragma unroll
    for (int column = 0; column < PIECE_COLUMNS; column += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int quad = (piece * PIECE_COLUMNS + column) / 8 + i / 2, first = i % 2 * 2;
        pairs[i] = ptx::pack<Out>(value(sum_at(sums, quad, first), place(warp, quad, first)),
                                  value(sum_at(sums, quad, first + 1), place(warp, quad, first + 1)));
      }
      const int row = warp % 4 * 16 + side * 8, across = column + lane / 16 * 8;
      const Tile at = ROWS_ARE_CHANNELS ? Tile{across, row} : Tile{row, across};
      ptx::store_matrices<ROWS_ARE_CHANNELS>(buffer + swizzled<128>(at.token + lane % 8, 2 * at.channel), pairs);
    }
  }

  DEVICE void store(const Sums& sums, Tile corner) const {
    constexpr int TILE_PIECES = COLUMNS / PIECE_COLUMNS, PIECES = ROW_TILES * TILE_PIECES;
    const int warpgroup = warp / 4;
    const bool leader = threadIdx.x % 128 == 0;
    u8* buffers = s.staging + warpgroup * STAGING * PIECE_BYTES;
#pragma unroll
    for (int first = 0; first < PIECES; first += STAGING) {
      if (leader) ptx::wait_for_store_reads();
      ptx::sync_threads(1 + warpgroup, 128);  // the buffers are free
#pragma unroll
      for (int piece = first; piece < smaller(first + STAGING, PIECES); ++piece)
        stage_piece(buffers + (piece - first) * PIECE_BYTES, sums, piece);
      ptx::fence_async_proxy();
      ptx::sync_threads(1 + warpgroup, 128);  // and now full
      if (!leader) continue;
#pragma unroll
      for (int piece = first; piece < smaller(first + STAGING, PIECES); ++piece) {
        const int row = (warpgroup * ROW_TILES + piece / TILE_PIECES) * 64, column = piece % TILE_PIECES * PIECE_COLUMNS;
        const Tile at = ROWS_ARE_CHANNELS ? Tile{column, row} : Tile{row, column};
        ptx::store_box(p.out_map, 2 * (corner.channel + at.channel), corner.token + at.token,
                       buffers + (piece - first) * PIECE_BYTES);
      }
      ptx::commit_stores();
    }
  }
{% else %}
  DEVICE void store(const Sums& sums, Tile corner) const {
#pragma unroll
    for (int quad = 0; quad < WARP_QUADS; ++quad)
#pragma unroll
      for (int i = 0; i < 4; ++i) store_one(sum_at(sums, quad, i), corner, place(warp, quad, i));
  }
{% endif %}
};
