// DeepGEMM's masked layout. Each expert has an equal share of the tokens, and uses the first routes[e] of them.
struct Span {
  int first, end;

  static DEVICE Span of(const Params& p, int expert) {
    const int share = p.m / EXPERTS;
    return {expert * share, expert * share + clamped(p.routes[expert], 0, share)};
  }
};

{% include "schedules/spans.cuh" %}
