"""Hold the cost model's picks against the tuner's on problems that no table has, and look for cliffs in M.

usage: untuned.py TABLE [SET]   (TABLE is from `tune_cases.py TABLE --cases SET`; SET defaults to untuned)
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import combinations, groupby
from pathlib import Path
from statistics import geometric_mean

import torch
from suite import SETS, Case
from tune_cases import problem_of

from kgen.kernels.mainloops import parse_tiling
from kgen.kernels.space import M_BUCKETS
from kgen.runtime.devices import required_gpu
from kgen.select import dispatch, tables
from kgen.tuning.bench import Bench

Times = dict[Case, float]
Bars = Iterator[tuple[str, float, float]]  # what, measured, the most allowed

EDGES = [
    m + past for m in M_BUCKETS[:-1] for past in (0, 1)
]  # a new kernel or a new row of tiles starts here


def measure(table: tables.Table, chosen: list[Case]) -> tuple[Times, Times]:
    """The times of the runtime's picks, and of the table's."""
    picked, tuned, sms = {}, {}, required_gpu("cuda").sm_count
    for problem, group in groupby(chosen, problem_of):
        cases, points = list(group), table.get(tables.key_of(problem, False), {})
        if tables.points(problem, False) or {case.m for case in cases} - set(points):
            sys.exit(f"FAIL: {problem.label} must be whole in TABLE, and in no table that is in use")
        torch.cuda.empty_cache()
        bench = Bench(problem)
        for case in [*cases, *(cases[0]._replace(m=m) for m in EDGES)]:
            bench.prepare(case.m, floats=False)
            picked[case] = bench.microseconds(dispatch.dispatch_table(problem, False).choose(case.m, sms))
            if case in cases:
                best = parse_tiling(problem, points[case.m]) or sys.exit(f"FAIL: no such kernel for {case}")
                tuned[case] = bench.microseconds(best)
            print(*case[1:], f"{picked[case]:.2f}", f"{tuned[case]:.2f}" if case in tuned else "", sep=",")
    return picked, tuned


def bars(picked: Times, tuned: Times) -> Bars:
    yield "the pick over the tuner's", geometric_mean(picked[case] / tuned[case] for case in tuned), 1.1
    pairs = [(a, b) for a, b in combinations(sorted(picked), 2) if a._replace(m=b.m) == b]
    ratio, case = max((picked[b] / picked[a], b) for a, b in pairs if b.m == a.m + 1)
    yield f"the dearest one token, {case[1:]}", ratio, 2  # a second row of tiles can double the work
    ratio, case = max((picked[a] / picked[b], a) for a, b in pairs)
    yield f"fewer tokens over more, {case[1:]}", ratio, 1.25


def main(path: str, cases: str = "untuned") -> int:
    results = list(bars(*measure(tables.read(Path(path)), SETS[cases])))
    for what, measured, most in results:
        print(f"{'MISS' if measured > most else 'ok':4} {what:60} {measured:6.3f}  at most {most}")
    return int(any(measured > most for _, measured, most in results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
