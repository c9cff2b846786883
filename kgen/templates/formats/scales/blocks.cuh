// Scale rule: FP8. The tensor cores keep about 14 bits of an accumulator, so each group's MMA result is
// promoted to float32. Scales that change along K apply then, and the others in the epilogue.
constexpr bool WEIGHTS_GROUPED = {{ not weights.scales_channels }};
constexpr int SCALE_ROWS = {{ weights.block_rows }};  // weight rows that share a group's scale

struct Group { u32 word; };
DEVICE Group fetch_group(const Weights& w, int channel, int group) {
  return {WEIGHTS_GROUPED ? *w.scales.group_word(channel / SCALE_ROWS, group) : 0};
}
DEVICE float group_scale(const Weights& w, Group fetched, int group) {
  return WEIGHTS_GROUPED ? w.scales.group_value(fetched.word, group) : 1.f;
}

struct Scaling {
  static constexpr bool CHANNELS_SCALED = !WEIGHTS_GROUPED;
  static DEVICE int scale_index(int channel) { return channel; }
  DEVICE explicit Scaling(const Params&) {}
  DEVICE float operator()(float acc, float token, float channel) const {
    if (TOKENS_SCALED) acc *= token;
    return CHANNELS_SCALED ? acc * channel : acc;
  }
};
