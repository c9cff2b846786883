// Scale rule: a float scale and an integer zero point for each group of a weight row.
{% if weights.format.scale_bits == 16 %}
struct Group {
  u32 word;  // a 16-bit scale leaves the low byte of its float32 free
  DEVICE float scale() const { return ptx::as_float(word & ~0xFFu); }
  DEVICE float scale_to_round() const { return ptx::as_float(word); }
  DEVICE u32 zero_twice() const { return ptx::prmt(word, 0, 0x4040); }
};
{% else %}
struct alignas(8) Group {
  u32 words[2];
  DEVICE float scale() const { return ptx::as_float(words[0]); }
  DEVICE float scale_to_round() const { return scale(); }
  DEVICE u32 zero_twice() const { return ptx::prmt(words[1], 0, 0x1010); }
};
{% endif %}

{% include "formats/scales/float_scale.cuh" %}
