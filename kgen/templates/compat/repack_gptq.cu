{% include "prelude.cuh" %}

// Turns GPTQ's tensors into kgen's own layout (see kgen/packing/), with 32-bit scales.
//
// Four lanes share one block of one output channel. Lane t makes bytes 16 t to 16 t + 15 of each segment,
// which hold codes 8 t to 8 t + 7 of each field. So reads and writes both cover whole sectors.
constexpr int BITS = {{ spec.bits }};
constexpr int FIELDS = {{ spec.fields }};  // of 32 codes, which fill BITS words of a GPTQ column
constexpr int PER_WORD = 16 / BITS, SEGMENTS = FIELDS / PER_WORD;
constexpr u32 MASK = (1 << BITS) - 1;

struct Matrix {
{{ spec.matrix.members }}
  DEVICE u32 operator()(int row, int column) const { return data[row * row_stride + column * column_stride]; }
};

{{ spec.params.declaration }}

// COUNT bits of a stream of words, from `bit` on, with higher ones left in. `bit` is a multiple of COUNT.
template <int COUNT, class Words> DEVICE u64 bits_at(int bit, Words word) {
  const bool straddles = 32 % COUNT != 0 && bit % 32 + COUNT > 32;
  return (u64(straddles ? word(bit / 32 + 1) : 0) << 32 | word(bit / 32)) >> bit % 32;
}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  const int t = threadIdx.x % 4, block = blockIdx.x % p.blocks;
  const int channel = blockIdx.x / p.blocks * (THREADS / 4) + threadIdx.x / 4;
  ptx::launch_dependents();
  ptx::wait_for_inputs();
  if (channel >= p.n) return;

  u64 octets[FIELDS];
#pragma unroll
  for (int field = 0; field < FIELDS; ++field)
    octets[field] = bits_at<8 * BITS>(8 * BITS * t, [&](int word) {
      const int row = (block * FIELDS + field) * BITS + word;
      return row < p.code_rows ? p.codes(row, channel) : 0;
    });

  for (int group = 4 * block + t; group < p.group_count; group += 4 * p.blocks) {
    const int row = group / p.repeats;
    const u32 stored = u32(bits_at<BITS>(channel * BITS, [&](int word) { return p.zeros(row, word); })) & MASK;
    p.groups[i64(group) * (ceil_div(p.n, 4) * 4) + channel] = u64(stored + 1) << 32 | p.scales(row, channel);
  }

  Chunk segments[SEGMENTS] = {};
#pragma unroll
  for (int field = 0; field < FIELDS; ++field)
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 code = u32(octets[field] >> i * BITS) & MASK;
#pragma unroll
      for (int s = 0; s < SEGMENTS; ++s) {
        u32& word = segments[s].words[i / 2];
        if (field / PER_WORD == s) word |= code << (i % 2 * 16 + field % PER_WORD * BITS);
        if (field / PER_WORD == SEGMENTS) word |= (code >> s & 1) << (i % 2 * 16 + 15);  // 3 bits: the spare ones
      }
    }
#pragma unroll
  for (int s = 0; s < SEGMENTS; ++s)
    p.packed[((i64(channel) * p.blocks + block) * SEGMENTS + s) * 4 + t] = segments[s];
}
