DEVICE Group fetch_group(const Weights& w, int channel, u32 group) {
  return (reinterpret_cast<const Group*>(w.groups) + channel)[u64(group) * GROUP_PITCH];
}

// A factor for each row is left to the epilogue, so that scaled weights stay within fp16's range.
struct Finish {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) { return channel; }
  DEVICE explicit Finish(const Params&) {}
  DEVICE float operator()(float sum, float, float channel) const { return sum * channel; }
};
