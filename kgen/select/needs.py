"""What prebuild and warmup put in a cache for a need: its kernels, and the picks that name them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from pathlib import Path

from kgen.common.sizes import MAX_M
from kgen.jit.program import Program
from kgen.kernels.mainloops import Spec
from kgen.kernels.manifest import Need
from kgen.kernels.problem import Problem
from kgen.kernels.render import Renderable, render
from kgen.kernels.steps import kernels_of
from kgen.select import dispatch


def programs_of(need: Need, max_m: int = MAX_M) -> list[Program]:
    """Everything that the runtime can load for `need`, on any card of its architecture."""
    kernels: list[Renderable]
    if isinstance(need, Problem):  # a stack's M counts each token once for every expert that takes it
        kernels = dispatch.all_kernels(need, MAX_M if need.experts else max_m)
    elif isinstance(need, Spec):
        kernels = [*kernels_of(need), *kernels_of(need.for_activations())]
    else:
        kernels = [need]
    return list(map(render, dict.fromkeys(kernels)))


def keep_picks(needs: Iterable[Need], folder: Path) -> None:
    """Spare later processes the ranking that `programs_of` has done."""
    problems = [
        each for need in needs if isinstance(need, Problem) for each in dispatch.routed_each_way(need)
    ]
    for problem, floats in product(problems, (False, True)):
        dispatch.dispatch_table(problem, floats).keep_picks(folder)
