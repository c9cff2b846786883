// Scale rule: one scale for each token and one for each weight row.
{% include "formats/scales/ungrouped.cuh" %}

struct Finish {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) { return channel; }
  DEVICE explicit Finish(const Params&) {}
  DEVICE float operator()(float sum, float token, float channel) const { return sum * token * channel; }
};
