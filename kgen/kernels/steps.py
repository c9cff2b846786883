"""What one call launches. Launching, prebuild, manifests and the sweeps all read this list."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from kgen.common.sizes import FLOAT_BYTES
from kgen.kernels.combine import CombineSpec
from kgen.kernels.mainloops import Spec
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import GatherSpec, NormSpec, PickSpec, SortSpec, gatherer_of, prologues_of


class Input(NamedTuple):
    """How a call's tokens arrive."""

    floats: bool  # or else as an Activation
    gathered_from: int = 0  # their K, if the weight's columns are in another order
    picked: bool = False  # whether the tokens are copied into expert order,
    sorted: bool = False  # which a router's choices give, or else the caller's `rows`


def steps(spec: Spec, input: Input) -> list[Any]:
    """The prologues in order, and then the GEMM."""
    problem = spec.problem
    prologues = prologues_of(problem)
    quantizes = input.floats and bool(prologues) and not spec.takes_floats
    kernels: list[Any] = [GatherSpec(problem.arch, input.gathered_from)] if input.gathered_from else []
    if quantizes:  # before picking, so that a token that several experts take is quantized once
        kernels.append(prologues[0].for_tiles_of(spec.tokens))
    if input.picked:
        floats = input.floats and not quantizes
        row_bytes = problem.k * FLOAT_BYTES[problem.dtype] if floats else problem.activations.width(problem.k)
        where = problem.arch, row_bytes
        kernels.append(SortSpec(*where, problem.experts) if input.sorted else PickSpec(*where))
    for later in () if spec.takes_last_prologue else prologues[1:]:
        joined = kernels[-1].absorbing(later) if kernels else None
        kernels = [*kernels[:-1], joined] if joined else [*kernels, later]
    return [*kernels, spec]


def inputs(spec: Spec) -> Iterator[Input]:
    """Every input that the runtime may bring to this GEMM. Uneven groups add a gather of their own K."""
    problem: Problem = spec.problem
    if problem.weights.borrowed:  # a drop-in's tokens always arrive as operands or as an Activation
        yield Input(floats=not problem.activations.quantized)
        return
    orders = [(False, False)]
    if problem.schedule == "offsets":
        orders += [(True, False), *[(True, True)] * problem.gated]
    for order in orders:
        if gatherer_of(problem):
            yield Input(True, problem.k, *order)
        yield Input(True, 0, *order)
        if problem.activations.quantized and not spec.takes_floats:
            yield Input(False, 0, *order)


def norm_for(problem: Problem) -> Any:
    """One kernel from floats to this problem's Activation, through RMSNorm, if there is one."""
    prologues = prologues_of(problem)
    return NormSpec(problem.arch, problem.k, problem.dtype).absorbing(prologues[0]) if prologues else None


def _companions(problem: Problem) -> Iterator[Any]:
    """What `quantize_activation`, `rms_norm` and `moe` launch beside a GEMM's own steps."""
    yield from prologues_of(problem)[:1]
    yield from filter(None, [NormSpec(problem.arch, problem.k, problem.dtype), norm_for(problem)])
    if problem.experts and not problem.gated:
        yield CombineSpec(problem.arch, problem.n, problem.out_dtype)


def kernels_of(spec: Spec) -> list[Any]:
    """All that can run with this GEMM."""
    companions = () if spec.problem.weights.borrowed else _companions(spec.problem)
    own = (kernel for each in inputs(spec) for kernel in steps(spec, each))
    return list(dict.fromkeys([*companions, *own]))
