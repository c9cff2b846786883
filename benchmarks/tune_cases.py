"""Tune kgen on the benchmark's cases. This is how the shipped Hopper table is made."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from suite import TUNED_MODELS, Case, add_case_arguments, chosen_cases

from kgen.formats import Format
from kgen.formats.weights.borrowed import laid_out
from kgen.jit.program import HOPPER
from kgen.kernels.epilogues import gated
from kgen.kernels.problem import Problem
from kgen.tuning.search import points_for, tune


def problem_of(case: Case) -> Problem:
    return Problem(Format(case.base, **case.options), case.n, case.k, HOPPER, experts=case.experts)


def borrows(case: Case) -> bool:
    """Whether a drop-in serves the case with kernels that differ much from a Weight's."""
    return case.suite in ("orbit", "infini", "deepseek") and case.m <= 16


def gates(case: Case) -> bool:
    """Whether a model runs the layer with its gate, which rules out some of the plain product's winners."""
    return case.suite == "models" and any((case.n, case.k) == gate_up for _, _, gate_up, _ in TUNED_MODELS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--budget", type=int, default=300, metavar="SECONDS")
    add_case_arguments(parser)
    parser.add_argument("-j", "--jobs", type=int)
    args = parser.parse_args()
    cases = chosen_cases(args)
    problems = [(problem_of(case), case.m) for case in cases]
    problems += [
        (replace(problem, weights=laid_out(problem.format, "rows")), m)
        for (problem, m), case in zip(problems, cases)
        if borrows(case)
    ]
    problems += [(replace(problem_of(case), epilogue=gated("silu")), case.m) for case in filter(gates, cases)]
    points = [point for problem, m in problems for point in points_for(problem, m)]
    return tune(list(dict.fromkeys(points)), args.table, args.budget, args.jobs)


if __name__ == "__main__":
    sys.exit(main())
