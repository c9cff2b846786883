// A caller's scales or bias. Their type and strides are arguments, so no kernel is compiled for them.
struct Strided {
  enum Type : int { {{ params.STRIDED_TYPES | join(", ") }} };  // UE8M0: four groups' exponents in one word
{{ params.STRIDED.members }}

  // A load in flight. Nothing waits for it until value() is called.
  struct Pending {
    u32 low, high;
    Type type;
    DEVICE float value() const {
      if (type == F16) return ptx::to_float(f16{u16(high)});
      return ptx::as_float(high << 16 | (type == F32 ? low : 0));
    }
  };

  // What stands in for missing data: a scale of 1 or a bias of -0, neither of which changes a bit.
  enum Neutral : u16 { ONE = 0x3F80, MINUS_ZERO = 0x8000 };

  DEVICE Pending fetch(int index, Neutral neutral = ONE) const {
    Pending loaded = {0, neutral, type};
    if (data) {
      const u16* halves = reinterpret_cast<const u16*>(data + i64(index) * stride);
      loaded.low = halves[0];
      loaded.high = halves[type == F32];
    }
    return loaded;
  }
  DEVICE void prefetch(int index) const {
    if (data) ptx::prefetch_line(data + i64(index) * stride);
  }

  DEVICE Strided from(int index) const { return {data + i64(index) * stride, stride, group_stride, type}; }
  DEVICE Strided of(int expert) const { return {data + i64(expert) * expert_stride, stride, group_stride, type}; }

  // Scales that change along K are F32 or UE8M0: either way, one word is loaded and then read.
  DEVICE const u32* group_word(int index, int group) const {
    const i64 column = type == UE8M0 ? group >> 2 : group;
    return reinterpret_cast<const u32*>(data + column * group_stride + i64(index) * stride);
  }
  DEVICE float group_value(u32 word, int group) const {
    return ptx::as_float(type == UE8M0 ? (word >> 8 * (group & 3) & 0xFF) << 23 : word);
  }
};
