// Scale rule: BitNet's. A token's scale divides, and runs of weight rows share one scale.
{% include "formats/scales/ungrouped.cuh" %}

struct Scaling {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) {
    return 0{% for start in weights.part_starts %} + (channel >= {{ start }}){% endfor %};
  }
  DEVICE explicit Scaling(const Params&) {}
  DEVICE float operator()(float acc, float token, float channel) const { return acc / token * channel; }
};
