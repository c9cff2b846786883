// Rounds to int8.
struct Range {
  float multiplier, scale;
  bool saturates;

  DEVICE explicit Range(float largest, float static_scale = 0.f) : saturates(static_scale != 0.f) {
    largest = ptx::max_or_nan(largest, 1e-10f);
    multiplier = 1.f / largest * 127.f;
    scale = largest * (1.f / 127.f);
    if (saturates) scale = largest * 0.f + static_scale, multiplier = 1.f / scale;
  }
  DEVICE int code(float x) const {
    const int rounded = ptx::round_to_int(x * multiplier);
    return saturates ? larger(-128, smaller(rounded, 127)) : rounded;
  }
  DEVICE u32 pair(float a, float b) const { return ptx::prmt(code(a), code(b), 0x40); }
};
