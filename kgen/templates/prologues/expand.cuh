{% include "prologues/expand_word.cuh" %}

// One field's int8 operands from chunk `chunk` of a row of packed nibbles.
DEVICE Chunk expand_chunk(const Codebook& codebook, const Chunk& nibbles, int chunk, int field) {
  Chunk values;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    values.words[word] = expand_word(codebook, nibbles.words[word], 32 * chunk + 8 * word, field);
  return values;
}

// Thread `member` of TEAM takes every TEAM-th chunk of the `rows` rows.
template <int TEAM>
DEVICE void expand_rows(const Codebook& codebook, const u8* from, i64 from_pitch, u8* to, int to_pitch, int rows,
                        int member) {
  constexpr int ROW_CHUNKS = ceil_div(K, 128) * 4, IN_FLIGHT = {{ spec.expand_depth }};
  for (int first = member; first < rows * ROW_CHUNKS; first += IN_FLIGHT * TEAM) {
    Chunk nibbles[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 index = first + i * TEAM, row = index / ROW_CHUNKS, chunk = index % ROW_CHUNKS;
      nibbles[i] = row < rows ? load_chunk<ceil_div(K, 2)>(from + row * from_pitch, 16 * chunk) : Chunk{};
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 index = first + i * TEAM, row = index / ROW_CHUNKS, chunk = index % ROW_CHUNKS;
      if (row >= rows) break;
#pragma unroll
      for (int field = 0; field < 2; ++field)
        *reinterpret_cast<Chunk*>(to + row * to_pitch + chunk / 4 * 128 + 64 * field + chunk % 4 * 16) =
            expand_chunk(codebook, nibbles[i], chunk, field);
    }
  }
}
