// Loader: BitNet's tiles of 16 rows by 32 weights. A word holds 16 neighbours along K, so it is one
// lane's whole share of a field, and the decoder's fields are that share's four words.
struct RowWords {
  u32 shares[FIELDS][1];

  DEVICE void fetch(const u8* codes, int channel, int block, int t) {
    const u32* row = reinterpret_cast<const u32*>(codes) + i64(channel / 16) * K + (channel & 8) * 2 + channel % 8;
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
      const int k = block * BLOCK_K + field * FIELD_K + 16 * t;
      shares[field][0] = K % BLOCK_K == 0 || k < K ? row[k / 32 * 32 + t % 2 * 8] : 0;
    }
  }

  DEVICE u32 operand(const Decoder& decode, int field, int i, Group group) const {
    return decode(shares[field], i, group);
  }
};
