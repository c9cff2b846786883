  // Each block lays its accumulators down where its rings were. Then each takes a share of the tile, and adds
  // up the cluster's accumulators for it in rank order, so the bits repeat.
  using Partial = Accumulator[TOKENS][CHANNELS + (ROWS_ARE_CHANNELS ? 4 : 8)];  // padded against bank conflicts
  static_assert(sizeof(Partial) <= sizeof(Shared::tokens) + sizeof(Shared::weights));

  DEVICE void store_four(Tile corner, Place at, const Chunk (&parts)[SPLIT_K]) const {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Accumulator total = from_bits<Accumulator>(parts[0].words[i]);
#pragma unroll
      for (int rank = 1; rank < SPLIT_K; ++rank) total += from_bits<Accumulator>(parts[rank].words[i]);
      values[i] = value(total, {at.token, at.channel + i});
    }
    const int token = corner.token + at.token, channel = corner.channel + at.channel;
    if constexpr (N % 4 == 0 && sizeof(Out) == 2) {
      const u64 packed = u64(ptx::pack<Half>(values[2], values[3])) << 32 | ptx::pack<Half>(values[0], values[1]);
      if (channel < N) *reinterpret_cast<u64*>(p.out + token * p.out_pitch + channel) = packed;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (channel + i < N) p.out[token * p.out_pitch + (channel + i)] = rounded(values[i]);
    }
  }

  DEVICE void store(const Accumulators& acc, Tile corner) const {
    constexpr int ROW_CHUNKS = CHANNELS / 4, STRIDE = 32 * WARPS * SPLIT_K;
    constexpr int IN_FLIGHT = smaller(ceil_div(TOKENS * ROW_CHUNKS, STRIDE), larger(8 / SPLIT_K, 1));
    Partial& partial = shared<Partial, DECODER_BYTES>();
    ptx::sync_threads(1, 32 * WARPS);  // no warp still reads the rings
#pragma unroll
    for (int quad = 0; quad < WARP_QUADS; ++quad)
#pragma unroll
      for (int i = 0; i < 4; ++i) partial[place(quad, i).token][place(quad, i).channel] = acc_at(acc, quad, i);
    ptx::publish_shared();
    sync_cluster();

    const u32 chunks = smaller(TOKENS, corner.end - corner.token) * ROW_CHUNKS;
#pragma unroll 1
    for (u32 first = (warp * SPLIT_K + blockIdx.x % SPLIT_K) * 32 + lane; first < chunks; first += IN_FLIGHT * STRIDE) {
      Chunk parts[IN_FLIGHT][SPLIT_K];
      const auto place_of = [&](int i) {
        const u32 chunk = smaller(first + i * STRIDE, chunks - 1);
        return Place{int(chunk / ROW_CHUNKS), int(chunk % ROW_CHUNKS * 4)};
      };
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
#pragma unroll
        for (int rank = 0; rank < SPLIT_K; ++rank)
          parts[i][rank] = ptx::load_from(rank, &partial[place_of(i).token][place_of(i).channel]);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * STRIDE < chunks) store_four(corner, place_of(i), parts[i]);
    }
  }
