// Decoder: indices into any 16 floats. Byte f of a word holds the two codes of field f, so one load from
// shared memory decodes both. Each lane has a copy of the table in a bank of its own.
struct Decoder {
  static_assert(BITS == 4 && sizeof(Operand) == 2, "it makes 16-bit floats of nibbles");
  using Table = u32[256][32];
  static_assert(sizeof(Table) == DECODER_BYTES);
  const u32 own_bank = threadIdx.x % 32 * 4;

  DEVICE explicit Decoder(const Weights& w) {
    const int level = reinterpret_cast<const int*>(w.codebook)[threadIdx.x % 16];
    const auto level_of = [&](int code) { return ptx::as_float(ptx::shuffle(level, code)); };
#pragma unroll 4
    for (int chunk = threadIdx.x; chunk < sizeof(Table) / 16; chunk += DECODING_THREADS) {
      const int codes = chunk / 8;
      const u32 pair = ptx::pack<Operand>(level_of(codes % 16), level_of(codes / 16));
      reinterpret_cast<Chunk*>(shared<Table>())[chunk] = {pair, pair, pair, pair};
    }
    ptx::sync_threads(1, DECODING_THREADS);
  }
  static DEVICE float total(Accumulator acc) { return acc; }

  DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
    const u32 offset = ptx::dot_bytes(words[0], 128u << 8 * field, own_bank);
    return *reinterpret_cast<const u32*>(ptx::shared_memory() + offset);
  }
};
