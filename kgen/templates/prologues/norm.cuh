{{ params.NORM.declaration }}

using Row = Octet<Input, K>;

// Eight gains, whose type is an argument, so that no kernel is compiled for it.
struct Gains {
  enum Type : int { {{ params.STRIDED_TYPES[:3] | join(", ") }} };
  Octet<f32, K> loaded;

  DEVICE void load(const Norm& norm, int k) {
    if (norm.gain_type == F32) loaded.load(norm.gain, k);
    else loaded.chunks[0] = load_chunk<2 * K>(norm.gain, 2 * k);
  }
  DEVICE float at(const Norm& norm, int i) const {
    const Chunk& halves = loaded.chunks[0];
    if (norm.gain_type == F32) return loaded[i];
    return norm.gain_type == BF16 ? Octet<bf16, K>{halves}[i] : Octet<f16, K>{halves}[i];
  }
};

template <class Value> DEVICE Row rounded_row(Value value) {
  Row row;
#pragma unroll
  for (int word = 0; word < 4 * Row::CHUNKS; ++word) {
    u32& to = row.chunks[word / 4].words[word % 4];
    if constexpr (SAME<Input, f32>) to = ptx::as_bits(value(word));
    else to = ptx::pack<{{ "f16" if spec.dtype == "f16" else "bf16" }}>(value(2 * word), value(2 * word + 1));
  }
  return row;
}

DEVICE float sum_across_warp(float value) {
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) value += ptx::shuffle_xor(value, mask);
  return value;
}

constexpr int ROW_OCTETS = ceil_div(K, 8);
constexpr int NORM_RUNS = ceil_div(K, 256);

DEVICE void prefetch_gains(const Norm& norm) {
  const int bytes = K * (norm.gain_type == Gains::F32 ? 4 : 2);
  for (int at = 128 * threadIdx.x; blockIdx.x == 0 && at < bytes; at += 128 * THREADS) ptx::prefetch_line(norm.gain + at);
}

// RMSNorm of one token, plus its residual if it has one, by the whole block. Thread t writes octets t, t + THREADS
// and so on of `to`. Squares are added by runs of 256, in `squares`, so the bits do not depend on THREADS.
DEVICE void normalize_row(const Norm& norm, const u8* from, i64 token, Row* to, float* squares) {
  constexpr int PASSES = ceil_div(ROW_OCTETS, THREADS), IN_FLIGHT = smaller(PASSES, {{ spec.norm_depth }});
  Row x[IN_FLIGHT];
  Gains gains[IN_FLIGHT] = {};
  const auto octet = [&](int pass) -> int { return pass * THREADS + threadIdx.x; };
  const auto load = [&](int pass, bool with_gains) {
    Row residual[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      x[i].load(from, 8 * octet(pass + i));
      if (norm.residual) residual[i].load(norm.residual + token * norm.residual_pitch, 8 * octet(pass + i));
      if (with_gains) gains[i].load(norm, 8 * octet(pass + i));
    }
    if (!norm.residual) return;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) x[i] = rounded_row([&](int j) { return x[i][j] + residual[i][j]; });
  };

#pragma unroll 1
  for (int pass = 0; pass < PASSES; pass += IN_FLIGHT) {
    load(pass, PASSES == IN_FLIGHT);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int at = octet(pass + i);
      if (norm.residual && blockIdx.y == 0 && at < ROW_OCTETS) reinterpret_cast<Row*>(norm.sum)[token * ROW_OCTETS + at] = x[i];
      float own = 0.f;
#pragma unroll
      for (int j = 0; j < 8; ++j) own = fmaf(x[i][j], x[i][j], own);
      own = sum_across_warp(own);
      if (at % 32 == 0 && at < ROW_OCTETS) squares[at / 32] = own;
    }
  }
  ptx::sync_block();
  float total = 0.f;
  for (int run = threadIdx.x % 32; run < NORM_RUNS; run += 32) total += squares[run];
  const float scale = 1.f / sqrtf(fmaf(sum_across_warp(total), 1.f / K, norm.eps));

#pragma unroll 1
  for (int pass = 0; pass < PASSES; pass += IN_FLIGHT) {
    if (PASSES > IN_FLIGHT) load(pass, true);  // a short row is still in registers
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int at = octet(pass + i); at < ROW_OCTETS)
        to[at] = rounded_row([&](int j) { return x[i][j] * scale * gains[i].at(norm, j); });
  }
}
