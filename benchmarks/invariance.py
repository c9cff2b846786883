"""What batch invariance costs on Llama-3-8B's layers, from bf16 tokens. Exits non-zero if it costs too much.

Prints CSV rows of scheme, M, N, K, and microseconds without the mode and with it, and then a verdict for each
family and band. A scheme whose sums are exact runs the same kernels either way, and is not timed.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch
from peers import kgen_weight, normal
from score import band, family
from suite import CASES, FORMAT_OPTIONS, LLAMA_8B, WEIGHT_BITS, Case, format_of
from timing import copies_needed, microseconds

import kgen
from kgen.jit.jobs import compile_all
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.kernels.steps import kernels_of
from kgen.runtime.call import chosen
from kgen.runtime.devices import required_gpu

LLAMA = [case for case in CASES if case.suite == "llama"]
MODES = False, True
MOST_MEAN, MOST_ALONE = 1.10, 1.25


def problem_of(case: Case, batch_invariant: bool) -> Problem:
    arch = required_gpu("cuda").arch
    return Problem(format_of(case.scheme), case.n, case.k, arch, batch_invariant=batch_invariant)


def timed(cases: Sequence[Case], samples: int) -> Iterator[tuple[Case, list[float]]]:
    """These share a weight."""
    first, tokens = kgen_weight(cases[0]), normal(max(case.m for case in cases), cases[0].k)
    weights = [copy.deepcopy(first) for _ in range(copies_needed(cases[0].weight_bytes))]
    whole = kgen.linear(tokens, first, batch_invariant=True)
    for case in cases:
        x = tokens[: case.m]
        if not torch.equal(kgen.linear(x, first, batch_invariant=True), whole[: case.m]):
            sys.exit(f"FAIL: {tuple(case)} has other bits in a larger batch")
        calls = ([partial(kgen.linear, x, w, batch_invariant=mode) for w in weights] for mode in MODES)
        yield case, [microseconds(each, samples) for each in calls]


def verdicts(ratios: Mapping[Case, float]) -> Iterator[tuple[bool, str]]:
    groups = defaultdict(list)
    for case, ratio in ratios.items():
        groups[family(case), band(case)].append(ratio)
    for (name, rows), own in groups.items():
        mean, worst = geometric_mean(own), max(own)
        yield (
            mean <= MOST_MEAN and worst <= MOST_ALONE,
            f"{name}, {rows}: {mean:.3f}, and at worst {worst:.3f}",
        )


def main() -> int:
    parser, known = argparse.ArgumentParser(description=__doc__), [*WEIGHT_BITS, *FORMAT_OPTIONS]
    schemes, counts = ([*dict.fromkeys(getattr(case, name) for case in LLAMA)] for name in ("scheme", "m"))
    parser.add_argument("schemes", nargs="*", default=schemes, help=f"of {', '.join(known)}")
    parser.add_argument("--m", type=int, nargs="+", default=counts)
    parser.add_argument("--samples", type=int, default=5)
    args = parser.parse_args()
    if unknown := {*args.schemes} - {*known}:
        parser.error(f"the suite has no scheme {', '.join(sorted(unknown))}")

    layers = []
    for scheme in args.schemes:
        own = [[Case("llama", scheme, m, n, k) for m in args.m] for n, k in LLAMA_8B]
        if all(problem_of(case, True) == problem_of(case, False) for case, *_ in own):
            print(f"# {scheme}: the same kernels")
        else:
            layers += own
    gpu, points = required_gpu("cuda"), product((case for cases in layers for case in cases), MODES)
    specs = (chosen(gpu, problem_of(case, mode), case.m, True) for case, mode in points)
    compile_all((render(kernel) for spec in specs for kernel in kernels_of(spec)), progress=False)

    ratios = {}
    for cases in layers:
        for case, (usual, invariant) in timed(cases, args.samples):
            print(*case[1:], f"{usual:.2f}", f"{invariant:.2f}", sep=",", flush=True)
            ratios[case] = invariant / usual
        torch.cuda.empty_cache()
    found = list(verdicts(ratios))
    for passed, line in found:
        print("#", "ok  " if passed else "MISS", line)
    return int(not all(passed for passed, _ in found))


if __name__ == "__main__":
    sys.exit(main())
