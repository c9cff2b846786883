// ROWS rows of ROW_SEGMENTS segments in shared memory, cut into planes that are WIDTH bytes wide. A row's chunks are
// swizzled so that the eight rows of one ldmatrix, which are pairs 2 GAP apart, lie in different banks.
template <int ROWS, int ROW_SEGMENTS, int GAP> struct alignas(128) Panel {
  static constexpr u32 WIDTH = ROW_SEGMENTS % 2 ? 64 : 128, PLANES = 64 * ROW_SEGMENTS / WIDTH, PERIOD = 8 * GAP;
  u8 planes[PLANES][ROWS * WIDTH];

  // The swizzle repeats, so whole periods of a constant `first` row become an instruction's offset.
  DEVICE u8* at(u32 first, u32 row, u32 byte, u32 lane_byte) {
    row += first % PERIOD;
    const u32 pair = row / (2 * GAP) % 4, swizzle = 16 * (WIDTH == 64 ? pair : 2 * pair + row % 2);
    return planes[byte / WIDTH] + first / PERIOD * PERIOD * WIDTH + ((row * WIDTH + (lane_byte ^ swizzle)) ^ byte % WIDTH);
  }

  // The block fills it in COPIES passes of a chunk for each thread.
  static constexpr u32 PASS_ROWS = THREADS * 16 / WIDTH, PASSES = ceil_div(ROWS, PASS_ROWS), COPIES = PLANES * PASSES;
  static DEVICE u32 own_row() { return threadIdx.x % THREADS / (WIDTH / 16); }  // tells the compiler its range
  static DEVICE u32 own_byte() { return threadIdx.x % (WIDTH / 16) * 16; }

  // `own` is this thread's first chunk, of a panel that starts `offset` bytes along a matrix's rows.
  // Zeros follow a row's end. Rows from `rows` on stay as they are, since their results are never stored.
  template <int ROW_BYTES, bool WHOLE_BLOCKS>
  DEVICE void copy(int number, bool wanted, const u8* own, i64 pitch, int offset, int rows) {
    constexpr int WHOLE_CHUNKS = ROW_BYTES / 16 * 16;
    const int first = number % PASSES * PASS_ROWS, byte = number / PASSES * WIDTH, column = offset + byte + own_byte();
    const u8* from = own + first * pitch + byte;
    u8* to = at(first, own_row(), byte, own_byte());
    wanted &= int(own_row()) < rows - first;
    if (WHOLE_CHUNKS < ROW_BYTES && column == WHOLE_CHUNKS) {  // a short last chunk, which no copy may read past
      if (wanted) *reinterpret_cast<Chunk*>(to) = gather_chunk<ROW_BYTES % 16>(from, 0);
    } else {
      ptx::copy_chunk_if(wanted, to, from, WHOLE_BLOCKS || column < ROW_BYTES);
    }
  }
};
