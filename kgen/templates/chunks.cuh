// The 16 bytes at `offset` in a row of ROW_BYTES, read one by one, with zeros past the row's end.
template <int ROW_BYTES> DEVICE Chunk gather_chunk(const u8* row, int offset) {
  Chunk c = {};
#pragma unroll
  for (int i = 0; i < 16; ++i)
    if (offset + i < ROW_BYTES) c.words[i / 4] |= u32(row[offset + i]) << 8 * (i % 4);
  return c;
}

// The same for a row that starts on a multiple of 16 bytes.
template <int ROW_BYTES> DEVICE Chunk load_chunk(const u8* row, int offset) {
  constexpr int WHOLE = ROW_BYTES / 16 * 16;
  if (WHOLE < ROW_BYTES && offset == WHOLE) return gather_chunk<ROW_BYTES>(row, WHOLE);
  return offset < WHOLE ? *reinterpret_cast<const Chunk*>(row + offset) : Chunk{};
}

template <class T> DEVICE T from_bits(u32 bits) {
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

// Eight floats of type T from position `k` of a row of LENGTH, with zeros past its end.
template <class T, int LENGTH> struct Octet {
  static constexpr int CHUNKS = sizeof(T) / 2, PER_WORD = 4 / sizeof(T);
  Chunk chunks[CHUNKS];

  DEVICE void load(const u8* row, int k) {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) chunks[c] = load_chunk<LENGTH * sizeof(T)>(row, k * sizeof(T) + 16 * c);
  }
  DEVICE float operator[](int i) const {
    const int word = i / PER_WORD;
    return ptx::to_float(from_bits<T>(chunks[word / 4].words[word % 4] >> 16 * (i % PER_WORD)));
  }
};
