// Rounds to e4m3.
struct Range {
  float multiplier, scale;

  DEVICE explicit Range(float largest, float static_scale = 0.f) {
    constexpr bool UE8M0 = {{ activations.ue8m0 }};
    scale = ptx::max_or_nan(largest, 1e-4f) * (1.f / 448.f);
    if (UE8M0 && scale == scale) scale = ptx::as_float((ptx::as_bits(scale) + 0x7FFFFF) & 0x7F800000);
    if (static_scale != 0.f) scale = largest * 0.f + static_scale;
    multiplier = 1.f / scale;
  }
  DEVICE u32 pair(float a, float b) const { return ptx::pack<e4m3>(a * multiplier, b * multiplier); }
};
