  // A warpgroup lays its output down as pieces with one token to a row, and TMA takes them
  // away, clipping the edges, while the next tile is under way.
  static constexpr int ROW_BYTES = 2 * (ROWS_ARE_CHANNELS ? PIECE_ROWS : PIECE_COLUMNS);
  static constexpr int TILE_PIECES = OUT_COLUMNS / PIECE_COLUMNS, PIECES = ROW_TILES * TILE_PIECES;

  DEVICE Place corner_of(int piece, Tile corner) const {
    const int row = (warp / 4 * ROW_TILES + piece / TILE_PIECES) * PIECE_ROWS;
    const int column = piece % TILE_PIECES * PIECE_COLUMNS;
    const Place at = ROWS_ARE_CHANNELS ? Place{column, row} : Place{row, column};
    return {corner.token + at.token, corner.channel + at.channel};
  }

  // A whole piece's factors would not fit in registers twice over, so a gate takes it in runs.
  static constexpr int PIECE_OUTPUTS = TILE_OUTPUTS / TILE_PIECES, RUN_OUTPUTS = PARTS == 1 ? PIECE_OUTPUTS : 8;

  DEVICE void stage_run(u8* buffer, const Accumulators& acc, int piece, int start) const {
    const auto index = [&](int i) { return index_of(piece * PIECE_OUTPUTS + start + i / PARTS, i % PARTS); };
    float values[RUN_OUTPUTS][PARTS];
#pragma unroll
    for (int i = 0; i < RUN_OUTPUTS * PARTS; ++i) values[i / PARTS][i % PARTS] = scaled(acc_at(acc, index(i)), place(index(i)));
    if (p.bias.data)
#pragma unroll
      for (int i = 0; i < RUN_OUTPUTS * PARTS; ++i) values[i / PARTS][i % PARTS] += bias(place(index(i)));
#pragma unroll
    for (int first = 0; first < RUN_OUTPUTS; first += 8) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = ptx::pack<Out>(epilogue(values[first + 2 * i]), epilogue(values[first + 2 * i + 1]));
      // The four 8 x 8 matrices lie two by two, or in a line where the epilogue has joined a warp's two halves.
      const int row = ROW_PARTS == 1 ? warp % 4 * 16 + (lane & 8) : warp % 4 * 8;
      const int across = ROW_PARTS == 1 ? 2 * (start + first) + (lane >> 4) * 8 : 4 * (start + first) + (lane & 24);
      const Place at = ROWS_ARE_CHANNELS ? Place{across, row} : Place{row, across};
      u8* line = buffer + swizzled<ROW_BYTES>(at.token + (lane & 7), 2 * at.channel);
      ptx::store_matrices<ROWS_ARE_CHANNELS>(line, pairs);
    }
  }

  // TMA needs rows that start on 16 bytes, and cannot stop at an expert's last token.
  // In its place the warpgroup carries a piece itself, in the widest units that the rows keep aligned.
  DEVICE void carry_piece(const u8* buffer, Place at, int end) const {
    using Unit = {{ {2: "u16", 4: "u32", 8: "u64", 16: "Chunk"}[spec.out_alignment] }};
    constexpr int ROW_UNITS = ROW_BYTES / sizeof(Unit), ROW_STEP = 128 / ROW_UNITS, IN_FLIGHT = 16 / sizeof(Unit);
    const u32 thread = warp % 4 * 32 + lane, byte = thread % ROW_UNITS * sizeof(Unit);
    const int channel = at.channel + byte / 2, top = thread / ROW_UNITS;
    const int rows = channel < OUT_N ? smaller(PIECE_BYTES / ROW_BYTES, end - at.token) : 0;
    Out* out = p.out + (at.token + top) * p.out_pitch + channel;
#pragma unroll 1
    for (int row = top; row < rows; row += IN_FLIGHT * ROW_STEP) {
      Unit units[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        units[i] = *reinterpret_cast<const Unit*>(buffer + swizzled<ROW_BYTES>(row + i * ROW_STEP, byte));
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i, out += ROW_STEP * p.out_pitch)
        if (row + i * ROW_STEP < rows) *reinterpret_cast<Unit*>(out) = units[i];
    }
  }

  DEVICE void store(const Accumulators& acc, Tile corner) const {
    const int warpgroup = warp / 4;
    const bool leader = OUT_MAPPED && threadIdx.x % 128 == 0;
    const bool carried = !OUT_MAPPED || (Schedule::RAGGED && corner.token + TOKENS > corner.end);
    u8* buffers = s.staging + warpgroup * STAGING * PIECE_BYTES;
#pragma unroll
    for (int first = 0; first < PIECES; first += STAGING) {
      if (leader) ptx::wait_for_store_reads();
      ptx::sync_threads(1 + warpgroup, 128);  // the buffers are free
#pragma unroll
      for (int piece = first; piece < smaller(first + STAGING, PIECES); ++piece)
#pragma unroll
        for (int start = 0; start < PIECE_OUTPUTS; start += RUN_OUTPUTS)
          stage_run(buffers + (piece - first) * PIECE_BYTES, acc, piece, start);
      if (OUT_MAPPED) ptx::fence_async_proxy();
      ptx::sync_threads(1 + warpgroup, 128);  // and now full
      if (carried)
#pragma unroll 1
        for (int piece = first; piece < smaller(first + STAGING, PIECES); ++piece)
          carry_piece(buffers + (piece - first) * PIECE_BYTES, corner_of(piece, corner), corner.end);
      if (carried || !leader) continue;
#pragma unroll
      for (int piece = first; piece < smaller(first + STAGING, PIECES); ++piece) {
        const Place at = corner_of(piece, corner);
        ptx::store_box(p.out_map, 2 * at.channel, at.token, buffers + (piece - first) * PIECE_BYTES);
      }
      ptx::commit_stores();
    }
  }
