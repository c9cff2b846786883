{% include "prelude.cuh" %}

// Puts tokens and their scales into expert order, a row for each of the router's choices that names an expert.
// Every block counts all of the choices, so that none waits for another, and then moves its own run of them.
// The order within an expert varies from launch to launch. No row's product depends on it.
constexpr int ROW_BYTES = {{ spec.row_bytes }};
constexpr int EXPERTS = {{ spec.experts }};

{% include "chunks.cuh" %}

{% include "choices.cuh" %}

{{ params.MOVE.declaration }}

{{ spec.params.declaration }}

{% include "prologues/move_row.cuh" %}

struct Shared {
  int earlier[EXPERTS];  // each expert's choices before this block's run, and then its next free row
  int later[EXPERTS];
};

DEVICE int expert_at(const Params& p, int choice) {
  return choice < p.count ? chosen_expert(p.choices, p.wide, choice, EXPERTS) : -1;
}

DEVICE void count_choices(const Params& p, Shared& s, int own_first) {
  constexpr int IN_FLIGHT = 8;
  for (int first = threadIdx.x; first < p.count; first += IN_FLIGHT * THREADS) {
    int experts[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) experts[i] = expert_at(p, first + i * THREADS);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (experts[i] >= 0) ptx::count_up((first + i * THREADS < own_first ? s.earlier : s.later)[experts[i]]);
  }
}

// Each lane of one warp takes a run of experts.
DEVICE void place_experts(const Params& p, Shared& s) {
  constexpr int RUN = ceil_div(EXPERTS, 32);
  const int lane = threadIdx.x, first = lane * RUN;
  int own = 0;
#pragma unroll 8
  for (int expert = first; expert < first + RUN; ++expert)
    if (expert < EXPERTS) own += s.earlier[expert] + s.later[expert];
  int through = own;
#pragma unroll
  for (int gap = 1; gap < 32; gap *= 2) through += ptx::shuffle(through, larger(lane - gap, 0)) * (lane >= gap);
  int start = through - own;
#pragma unroll 8
  for (int expert = first; expert < first + RUN; ++expert) {
    if (expert >= EXPERTS) break;
    if (blockIdx.x == 0) p.offsets[expert] = start;
    s.earlier[expert] += start;
    start = s.earlier[expert] + s.later[expert];
  }
  if (blockIdx.x == 0 && lane == 31) p.offsets[EXPERTS] = through;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) {{ spec.name }}(const __grid_constant__ Params p) {
  Shared& s = shared<Shared>();
  const int first = blockIdx.x * p.run, end = smaller(first + p.run, p.count);
  ptx::launch_dependents();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) s.earlier[expert] = s.later[expert] = 0;
  ptx::sync_block();
  ptx::wait_for_inputs();
  count_choices(p, s, first);
  ptx::sync_block();
  if (threadIdx.x < 32) place_experts(p, s);
  ptx::sync_block();

  for (int choice = first + threadIdx.x / 32; choice < end; choice += THREADS / 32) {
    int row = -1;
    if (threadIdx.x % 32 == 0) {
      if (const int expert = expert_at(p, choice); expert >= 0) row = ptx::count_up(s.earlier[expert]);
      p.rows[choice] = row;
    }
    row = ptx::shuffle(row, 0);
    if (row >= 0) move_row<32>(p.move, choice / p.top_k, row);
  }
}
