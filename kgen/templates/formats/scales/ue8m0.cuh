// Scale rule: a UE8M0 exponent for each 32 weights, moved up so that a row's largest is 254.
struct Group {
  static constexpr float UNIT = 0.5f;
  u32 word;

  DEVICE u32 pair(int odd) const {
    const u32 powers = (odd ? word >> 1 : word << 7) & 0x7F807F80;
    if constexpr (SAME<Operand, bf16>) return powers;
    return ptx::pack<f16>(ptx::as_float(powers << 16) * 0x1p-112f, ptx::as_float(powers & ~0xFFFFu) * 0x1p-112f);
  }
};

{% include "formats/scales/micro.cuh" %}
