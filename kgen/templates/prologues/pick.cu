{% include "prelude.cuh" %}

// Puts tokens and their scales into expert order: row i is token rows[i], or zeros if there is no such token.
// A block takes one row.
constexpr int ROW_BYTES = {{ spec.row_bytes }};

{% include "chunks.cuh" %}

{{ params.MOVE.declaration }}

{{ spec.params.declaration }}

{% include "prologues/move_row.cuh" %}

extern "C" __global__ void __launch_bounds__(THREADS) {{ spec.name }}(const __grid_constant__ Params p) {
  ptx::launch_dependents();
  ptx::wait_for_inputs();
  move_row<THREADS>(p.move, p.rows[blockIdx.x], blockIdx.x);
}
