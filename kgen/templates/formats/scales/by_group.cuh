DEVICE Group fetch_group(const Weights& w, int channel, u32 group) {
  return (reinterpret_cast<const Group*>(w.groups) + channel)[u64(group) * GROUP_PITCH];
}

// A factor for each row is left to the epilogue, so that scaled weights stay within fp16's range.
struct Scaling {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) { return channel; }
  DEVICE explicit Scaling(const Params&) {}
  DEVICE float operator()(float acc, float token, float channel) const {
    return (TOKENS_SCALED ? acc * token : acc) * channel;
  }
};
