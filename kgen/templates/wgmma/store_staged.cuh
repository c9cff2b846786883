  // A warpgroup lays its output down as pieces with one token to a row, and the copy engine takes them
  // away, clipping the edges, while the next tile is under way.
  DEVICE void stage_piece(u8* buffer, const Sums& sums, int piece) const {
    constexpr int ROW_BYTES = 2 * (ROWS_ARE_CHANNELS ? 64 : PIECE_COLUMNS);
#pragma unroll
    for (int column = 0; column < PIECE_COLUMNS; column += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int quad = (piece * PIECE_COLUMNS + column) / 8 + i / 2, first = i % 2 * 2;
        pairs[i] = ptx::pack<Out>(value(sum_at(sums, quad, first), place(quad, first)),
                                  value(sum_at(sums, quad, first + 1), place(quad, first + 1)));
      }
      const int row = warp % 4 * 16 + (lane & 8), across = column + (lane >> 4) * 8;
      const Tile at = ROWS_ARE_CHANNELS ? Tile{across, row} : Tile{row, across};
      u8* line = buffer + swizzled<ROW_BYTES>(at.token + (lane & 7), 2 * at.channel);
      ptx::store_matrices<ROWS_ARE_CHANNELS>(line, pairs);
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
        const int row = (warpgroup * ROW_TILES + piece / TILE_PIECES) * 64;
        const int column = piece % TILE_PIECES * PIECE_COLUMNS;
        const Tile at = ROWS_ARE_CHANNELS ? Tile{column, row} : Tile{row, column};
        ptx::store_box(p.out_map, 2 * (corner.channel + at.channel), corner.token + at.token,
                       buffers + (piece - first) * PIECE_BYTES);
      }
      ptx::commit_stores();
    }
  }
