// Scale rule: BitNet's. A token's scale divides, and runs of weight rows share one scale.
{% include "formats/scales/ungrouped.cuh" %}

struct Finish {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) {
    return 0{% for start in layer.part_starts %} + (channel >= {{ start }}){% endfor %};
  }
  DEVICE explicit Finish(const Params&) {}
  DEVICE float operator()(float sum, float token, float channel) const { return sum / token * channel; }
};
