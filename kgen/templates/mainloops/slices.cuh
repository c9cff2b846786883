// Batch invariance. K is cut into SLICES runs of blocks, the longer ones first. Each is accumulated from zero,
// and the results are added first to last, whether warps, blocks or one loop share them out.
constexpr int SLICES = {{ problem.k_slices | length }};

__device__ constexpr int slice_start(int slice) { return slice * (BLOCKS / SLICES) + smaller(slice, BLOCKS % SLICES); }
