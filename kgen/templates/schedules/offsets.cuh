// Expert e has the tokens from routes[e] up to routes[e + 1].
struct Span {
  int first, end;

  static DEVICE Span of(const Params& p, int expert) {
    const int first = clamped(p.routes[expert], 0, p.m);
    return {first, clamped(p.routes[expert + 1], first, p.m)};
  }
};

{% include "schedules/spans.cuh" %}
