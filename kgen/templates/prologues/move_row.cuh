// TEAM threads move one token, with its scales, to a row of the output. Zeros stand for a token that does not exist.
template <int TEAM> DEVICE void move_row(const Move& move, u32 token, i64 row) {
  constexpr int CHUNKS = ceil_div(ROW_BYTES, 16), IN_FLIGHT = smaller(ceil_div(CHUNKS, TEAM), 8);
  const int member = threadIdx.x % TEAM;
  const bool exists = token < u32(move.tokens);
  const u32* scales = move.scales + token * move.token_stride;
  const u32 first_scale = exists && member < move.words ? scales[member * move.word_stride] : 0;
#pragma unroll 1
  for (int first = member; first < CHUNKS; first += IN_FLIGHT * TEAM) {
    Chunk chunks[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      chunks[i] = exists ? load_chunk<ROW_BYTES>(move.x + token * move.x_pitch, 16 * (first + i * TEAM)) : Chunk{};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * TEAM < CHUNKS) move.out[row * CHUNKS + first + i * TEAM] = chunks[i];
  }
#pragma unroll 1
  for (int word = member; word < move.words; word += TEAM)
    move.out_scales[i64(word) * move.out_stride + row] = word == member || !exists ? first_scale : scales[word * move.word_stride];
}
