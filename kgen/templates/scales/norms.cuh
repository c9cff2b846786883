// Scale rule: a norm for each token and each weight row, and the two codebooks' steps.
{% include "scales/ungrouped.cuh" %}

struct Finish {
  static constexpr bool CHANNELS_SCALED = true;
  static DEVICE int scale_index(int channel) { return channel; }
  float step;
  DEVICE explicit Finish(const Params& p) : step(p.w.steps ? p.w.steps[0] * p.w.steps[1] : p.w.step) {}
  DEVICE float operator()(float sum, float token, float channel) const {
    return sum * (token * channel * step);
  }
};
