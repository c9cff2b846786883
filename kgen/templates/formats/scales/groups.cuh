// Scale rule: a float scale for each group of a weight row.
struct Group {
  u32 word;
  DEVICE float scale() const { return ptx::as_float(word); }
  DEVICE float scale_to_round() const { return scale(); }
};

{% include "formats/scales/float_scale.cuh" %}
