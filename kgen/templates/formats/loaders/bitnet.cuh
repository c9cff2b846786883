// Loader: BitNet's tiles of 16 rows by 32 weights. A word holds 16 neighbours along K, so it is one
// lane's whole share of a field, and the decoder's fields are that share's four words.
struct RowWords {
  u32 shares[FIELDS][1];
{% if spec.relays_weights %}
  Chunk segments[1];  // the same codes as a row-major weight has them
{% endif %}

  static DEVICE const u8* lane_start(const u8* codes, int channel, int t) {
    return codes + 4 * (i64(channel / 16) * K + t / 2 * 32 + (channel & 8) * 2 + t % 2 * 8 + channel % 8);
  }

  // A word for each weight along K: there are as many rows in a tile as weights in a word.
  DEVICE void fetch(const u8* start, u32 block, int t) {
    const u32* at = reinterpret_cast<const u32*>(start) + u64(block) * BLOCK_K;
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
      const bool inside = K % BLOCK_K == 0 || block * BLOCK_K + field * FIELD_K + 16 * t < K;
      shares[field][0] = inside ? at[field * FIELD_K] : 0;
    }
{% if spec.relays_weights %}
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      segments[0].words[i] = 0;
#pragma unroll
      for (int field = 0; field < FIELDS; ++field)
        segments[0].words[i] |= (shares[field][0] >> BITS * i & 0x03030303) << BITS * field;
    }
{% endif %}
  }

  DEVICE u32 operand(const Decoder& decode, int field, int i, Group group) const {
    return decode(shares[field], i, group);
  }
};
