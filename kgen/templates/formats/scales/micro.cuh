// With one-byte scales a Group holds a whole block's, a byte for each field. Their product with a 4-bit float is
// exact, so the decoder applies it and nothing is promoted. Group::pair(odd) is what to multiply the even or the
// odd fields' subnormal operands by, to count them in UNITs.
DEVICE float group_scale(const Weights&, Group, int) { return 1.f; }
DEVICE u32 scale_operand(u32 operand, Group) { return operand; }

{% include "formats/scales/by_group.cuh" %}
