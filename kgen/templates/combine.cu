{% include "prelude.cuh" %}

// Adds up each token's rows from its experts, times the router's weights: in float32, in the order of its choices.
// A block takes one token, and blocks that differ in y share its channels.
constexpr int N = {{ spec.n }};
constexpr int WIDTH = {{ spec.width }};  // the channels of one thread, which keep its loads aligned
using Value = {{ spec.dtype }};
struct alignas(WIDTH * sizeof(Value)) Values { Value of[WIDTH]; };

{% include "chunks.cuh" %}

{% include "strided.cuh" %}

{% include "choices.cuh" %}

{{ spec.params.declaration }}

// Or -1, for a choice that names no expert.
DEVICE int row_of(const Params& p, int choice) {
  if (p.rows) return p.rows[choice];
  return chosen_expert(p.choices, p.wide, choice, p.experts) < 0 ? -1 : choice;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) {{ spec.name }}(const __grid_constant__ Params p) {
  constexpr int IN_FLIGHT = 8, PITCH = N / WIDTH;
  const int token = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
  ptx::launch_dependents();
  ptx::wait_for_inputs();
  if (column >= PITCH) return;

  float totals[WIDTH] = {};
  for (int first = 0; first < p.top_k; first += IN_FLIGHT) {
    int rows[IN_FLIGHT];
    Strided::Pending weights[IN_FLIGHT];
    Values values[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int choice = token * p.top_k + smaller(first + i, p.top_k - 1);
      rows[i] = first + i < p.top_k ? row_of(p, choice) : -1;
      weights[i] = p.weights.fetch(choice);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) values[i] = rows[i] < 0 ? Values{} : p.products[i64(rows[i]) * PITCH + column];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const float weight = rows[i] < 0 ? 0.f : weights[i].value();
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) totals[j] = fmaf(weight, ptx::to_float(values[i].of[j]), totals[j]);
    }
  }

  Values out;
#pragma unroll
  for (int j = 0; j < WIDTH; ++j)
    out.of[j] = from_bits<Value>({{ "ptx::as_bits(totals[j])" if spec.dtype == "f32" else "ptx::pack<Value>(totals[j], 0.f)" }});
  p.out[i64(token) * PITCH + column] = out;
}
