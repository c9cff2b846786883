  // A warpgroup lays its output down as pieces with one token to a row, and the copy engine takes them
  // away, clipping the edges, while the next tile is under way.
  static constexpr int ROW_BYTES = 2 * (ROWS_ARE_CHANNELS ? 64 : PIECE_COLUMNS);
  static constexpr int TILE_PIECES = COLUMNS / PIECE_COLUMNS, PIECES = ROW_TILES * TILE_PIECES;

  DEVICE Place corner_of(int piece, Tile corner) const {
    const int row = (warp / 4 * ROW_TILES + piece / TILE_PIECES) * 64, column = piece % TILE_PIECES * PIECE_COLUMNS;
    const Place at = ROWS_ARE_CHANNELS ? Place{column, row} : Place{row, column};
    return {corner.token + at.token, corner.channel + at.channel};
  }

  DEVICE void stage_piece(u8* buffer, const Sums& sums, int piece) const {
    const int first = piece * PIECE_COLUMNS / 8;
    float values[PIECE_COLUMNS / 2];
#pragma unroll
    for (int i = 0; i < PIECE_COLUMNS / 2; ++i)
      values[i] = scaled(sum_at(sums, first + i / 4, i % 4), place(first + i / 4, i % 4));
    if (p.bias.data)
#pragma unroll
      for (int i = 0; i < PIECE_COLUMNS / 2; ++i) values[i] += bias(place(first + i / 4, i % 4));
#pragma unroll
    for (int column = 0; column < PIECE_COLUMNS; column += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = ptx::pack<Out>(values[column / 2 + 2 * i], values[column / 2 + 2 * i + 1]);
      const int row = warp % 4 * 16 + (lane & 8), across = column + (lane >> 4) * 8;
      const Place at = ROWS_ARE_CHANNELS ? Place{across, row} : Place{row, across};
      u8* line = buffer + swizzled<ROW_BYTES>(at.token + (lane & 7), 2 * at.channel);
      ptx::store_matrices<ROWS_ARE_CHANNELS>(line, pairs);
    }
  }

  // The copy engine cannot stop at an expert's last token, so there the warpgroup carries the pieces itself.
  DEVICE void carry_pieces(const u8* buffers, int first, int end, Tile corner) const {
#pragma unroll 1
    for (u32 byte = (warp % 4 * 32 + lane) * 16; byte < (end - first) * PIECE_BYTES; byte += 128 * 16) {
      const Place at = corner_of(first + byte / PIECE_BYTES, corner);
      const int token = at.token + byte % PIECE_BYTES / ROW_BYTES, channel = at.channel + byte % ROW_BYTES / 2;
      if (token < corner.end && channel < N)
        *reinterpret_cast<Chunk*>(p.out + token * p.out_pitch + channel) =
            *reinterpret_cast<const Chunk*>(buffers + swizzled<ROW_BYTES>(byte / ROW_BYTES, byte % ROW_BYTES));
    }
  }

  DEVICE void store(const Sums& sums, Tile corner) const {
    const int warpgroup = warp / 4;
    const bool leader = threadIdx.x % 128 == 0;
    const bool cut_short = Schedule::RAGGED && corner.token + TOKENS > corner.end;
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
      if (cut_short) carry_pieces(buffers, first, smaller(first + STAGING, PIECES), corner);
      if (cut_short || !leader) continue;
#pragma unroll
      for (int piece = first; piece < smaller(first + STAGING, PIECES); ++piece) {
        const Place at = corner_of(piece, corner);
        ptx::store_box(p.out_map, 2 * at.channel, at.token, buffers + (piece - first) * PIECE_BYTES);
      }
      ptx::commit_stores();
    }
  }
