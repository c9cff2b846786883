// Scale rule: a norm for each token and each weight row, and the two codebooks' steps.
{% include "formats/scales/ungrouped.cuh" %}

struct Scaling {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) { return channel; }
  float steps[2];
  DEVICE explicit Scaling(const Params& p) : steps{p.w.step, 1.f} {
    if (p.w.steps) steps[0] = p.w.steps[0], steps[1] = p.w.steps[1];
  }
  DEVICE float operator()(float acc, float token, float channel) const {
    return acc * (token * channel * (steps[0] * steps[1]));
  }
};
