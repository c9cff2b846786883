{% set terms = "SLICES" if spec.own_slices > 1 else "SPLIT_K" %}
  // Each block lays its accumulators down where its rings were. Then each takes a share of the tile, and adds
  // up the cluster's accumulators for it in rank order, so the bits repeat.
  using Partial = Accumulator[TOKENS][CHANNELS + (ROWS_ARE_CHANNELS ? 4 : 8)];  // padded against bank conflicts
  static_assert(sizeof(Partial) <= sizeof(Shared::tokens) + sizeof(Shared::weights));
{% if spec.own_slices > 1 %}

  // The rings are still in use when a block's earlier slices end, so those lie after Shared.
  static DEVICE Partial& partial_of(int slice) {
    if (slice == OWN_SLICES - 1) return shared<Partial, DECODER_BYTES>();
    return shared<Partial[OWN_SLICES - 1], DECODER_BYTES + sizeof(Shared)>()[slice];
  }
  DEVICE void lay_down(const Accumulators& acc, int slice) const {
#pragma unroll
    for (int i = 0; i < ROW_TILES * TILE_ACCUMULATORS; ++i) partial_of(slice)[place(i).token][place(i).channel] = acc_at(acc, i);
  }
{% endif %}

  DEVICE void store_four(Tile corner, Place at, const Chunk (&shares)[PARTS][{{ terms }}]) const {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float parts[PARTS];
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        Accumulator total = from_bits<Accumulator>(shares[part][0].words[i]);
#pragma unroll
        for (int rank = 1; rank < {{ terms }}; ++rank) total += from_bits<Accumulator>(shares[part][rank].words[i]);
        parts[part] = biased(total, {at.token, part * OUT_CHANNELS + at.channel + i});
      }
      values[i] = epilogue(parts);
    }
    const int token = corner.token + at.token, channel = corner.channel + at.channel;
    if constexpr (OUT_N % 4 == 0 && sizeof(Out) == 2) {
      const u64 packed = u64(ptx::pack<Half>(values[2], values[3])) << 32 | ptx::pack<Half>(values[0], values[1]);
      if (channel < OUT_N) *reinterpret_cast<u64*>(p.out + token * p.out_pitch + channel) = packed;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (channel + i < OUT_N) p.out[token * p.out_pitch + (channel + i)] = rounded(values[i]);
    }
  }

  DEVICE void store(const Accumulators& acc, Tile corner) const {
    constexpr int ROW_CHUNKS = OUT_CHANNELS / 4, STRIDE = 32 * WARPS * SPLIT_K;
    constexpr int IN_FLIGHT = smaller(ceil_div(TOKENS * ROW_CHUNKS, STRIDE), larger(8 / {{ terms }} / PARTS, 1));
    Partial& partial = shared<Partial, DECODER_BYTES>();
    ptx::sync_threads(1, 32 * WARPS);  // no warp still reads the rings
#pragma unroll
    for (int i = 0; i < ROW_TILES * TILE_ACCUMULATORS; ++i) partial[place(i).token][place(i).channel] = acc_at(acc, i);
    ptx::publish_shared();
    sync_cluster();

    const u32 chunks = smaller(TOKENS, corner.end - corner.token) * ROW_CHUNKS;
#pragma unroll 1
    for (u32 first = (warp * SPLIT_K + blockIdx.x % SPLIT_K) * 32 + lane; first < chunks; first += IN_FLIGHT * STRIDE) {
      Chunk shares[IN_FLIGHT][PARTS][{{ terms }}];
      const auto place_of = [&](int i) {
        const u32 chunk = smaller(first + i * STRIDE, chunks - 1);
        return Place{int(chunk / ROW_CHUNKS), int(chunk % ROW_CHUNKS * 4)};
      };
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
#pragma unroll
          for (int rank = 0; rank < {{ terms }}; ++rank)
            shares[i][part][rank] =
{% if spec.own_slices > 1 %}
                ptx::load_from(rank / OWN_SLICES,
                               &partial_of(rank % OWN_SLICES)[place_of(i).token][part * OUT_CHANNELS + place_of(i).channel]);
{% else %}
                ptx::load_from(rank, &partial[place_of(i).token][part * OUT_CHANNELS + place_of(i).channel]);
{% endif %}
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * STRIDE < chunks) store_four(corner, place_of(i), shares[i]);
    }
  }
