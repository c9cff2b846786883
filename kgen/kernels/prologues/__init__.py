"""The kernels that turn a layer's input into a GEMM's operands. A module each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kgen.kernels.problem import Problem
from kgen.kernels.prologues.expand import ExpandSpec
from kgen.kernels.prologues.gather import GatherSpec
from kgen.kernels.prologues.norm import NormSpec
from kgen.kernels.prologues.pick import PickSpec, SortSpec
from kgen.kernels.prologues.quantize import QuantizeSpec
from kgen.kernels.prologues.rotate import RotateSpec

PROLOGUES = (NormSpec, QuantizeSpec, RotateSpec, ExpandSpec, GatherSpec, PickSpec, SortSpec)

# By the names that activation formats give.
_MAKERS: dict[str, Callable[[Problem], Any]] = {
    "quantize": QuantizeSpec.of,
    "rotate": RotateSpec.of,
    "expand": ExpandSpec.of,
}


def prologues_of(problem: Problem) -> list[Any]:
    """From floats to operands. The first is the kernel behind `quantize_activation`."""
    return [_MAKERS[name](problem) for name in problem.activations.prologues]


def gatherer_of(problem: Problem) -> GatherSpec | None:
    """The kernel that goes first if the weight is in act-order, where it can be."""
    in_groups = problem.weights.grouped and problem.format.options.get("group_size")
    regroups = in_groups and not problem.activations.quantized
    return GatherSpec(problem.arch, problem.k) if regroups else None
