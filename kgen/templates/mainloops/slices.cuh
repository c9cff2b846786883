// Batch invariance. K is cut into slices, of which the last may be short. Each is accumulated from zero, and the
// results are added first to last, whether warps, blocks or one loop share them out.
constexpr int SLICES = {{ spec.slices.number }};
constexpr int SLICE_BLOCKS = {{ spec.slices.blocks }};
static_assert((SLICES - 1) * SLICE_BLOCKS < BLOCKS && BLOCKS <= SLICES * SLICE_BLOCKS);
