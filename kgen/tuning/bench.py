"""Checks and times candidates as a model runs them: in a graph, on cold weights, between other kernels."""

from __future__ import annotations

import copy
import statistics
import time
from functools import cache, partial
from typing import NamedTuple

import torch

from kgen.activation import Activation
from kgen.common.sizes import ceil_div
from kgen.kernels.mainloops import Spec
from kgen.kernels.problem import Problem
from kgen.kernels.routing import busiest, weights_read
from kgen.ops.products import quantize_activation
from kgen.quant import reference
from kgen.quant.quantizing import quantize_plain
from kgen.runtime.arguments import TORCH_TYPES
from kgen.runtime.binding import Choose, ExpertBinding, bound
from kgen.tuning.company import Company
from kgen.tuning.timer import Timer
from kgen.weight import Weight

_COLD_BYTES = 160 << 20  # three times the largest L2
_MOST_COPIES = 160
_CHAIN = 48  # calls to a sample: blocks that launch early take a while to settle on their SMs
_SAMPLE_FLOPS, _SAMPLE_BYTES = 4e11, 1e9  # long kernels need fewer
_SETTLING_SECONDS = 0.01
_REST = 4  # samples' worth of time after a kernel that works the tensor cores, to stay off the power limit
_TOLERANCE = 0.01  # for float sums: several times the rounding to bf16
_ROUNDING = 0.015  # and more for a kernel that rounds scaled weights to int8, which alone gives 0.01


class WrongResultError(Exception):
    pass


class Times(NamedTuple):
    """In microseconds. Either alone would favour kernels that are much slower in the other's setting."""

    back_to_back: float
    in_company: float


def tolerance(spec: Spec) -> float:
    """As a share of the reference's norm."""
    return _TOLERANCE + spec.rounds_weights * _ROUNDING


def random_offsets(experts: int, m: int, seed: int) -> torch.Tensor:
    chosen = torch.randint(experts, (m,), generator=torch.Generator().manual_seed(seed))
    return torch.bincount(chosen + 1, minlength=experts + 1).cumsum(0).to("cuda", torch.int32)


@cache
def _always(spec: Spec) -> Choose:
    return lambda gpu, may_quantize: spec


class Bench:
    """One problem's weights, with an input and its right answer for the M in hand.

    A drop-in's kernels run on a Weight too, so its rows must be whole blocks.
    """

    def __init__(self, problem: Problem, checked: bool = True) -> None:
        self.problem, self._checked = problem, checked
        self._plain = quantize_plain(self._normal(problem.n), problem.format)
        first = Weight._from_plain(self._plain)
        if problem.experts:  # all alike, which makes no difference to the time
            first = Weight.stack([first] * problem.experts)
        size = problem.n * problem.weight_row_bytes * (problem.experts or 1)
        copies = min(_MOST_COPIES, ceil_div(_COLD_BYTES, size))
        self._weights = [first, *(copy.deepcopy(first) for _ in range(max(2, copies) - 1))]
        self._timer, self._company = Timer(), Company()

    def _normal(self, rows: int) -> torch.Tensor:
        return torch.randn(rows, self.problem.k, device="cuda", dtype=TORCH_TYPES[self.problem.dtype])

    def prepare(self, m: int, floats: bool) -> None:
        problem, x = self.problem, self._normal(m)
        quantized = quantize_activation(x, self._weights[0]) if self.problem.activations.quantized else x
        self._x: torch.Tensor | Activation = x if floats else quantized
        self._expected = (
            reference.linear(quantized, self._plain, epilogue=problem.epilogue) if self._checked else None
        )
        read = int(weights_read(problem, m) * problem.n * problem.weight_row_bytes)
        wanted = max(_CHAIN, min(ceil_div(_COLD_BYTES, read), _MOST_COPIES))
        self._calls = int(
            max(2, min(wanted, _SAMPLE_BYTES / read, _SAMPLE_FLOPS / (m * problem.n * problem.k)))
        )
        self._offsets = [
            random_offsets(problem.experts, m, seed) for seed in range(self._calls * bool(problem.experts))
        ]
        self._company.prepare(tokens := busiest(problem, m))
        self._heats = tokens > 64
        self._overhead: float | None = None  # the company's own time
        torch.cuda.synchronize()

    def _call(self, spec: Spec, index: int, out: torch.Tensor | None = None) -> torch.Tensor:
        w = self._weights[index % len(self._weights)]
        binding, pinned = bound(w, self.problem.epilogue), _always(spec)
        if isinstance(binding, ExpertBinding):
            return binding.grouped_linear(self._x, w, self._offsets[index], None, None, out, None, pinned)
        return binding.linear(self._x, w, None, out, None, pinned)

    def _call_in_company(self, spec: Spec, index: int) -> None:
        self._company(index)
        self._call(spec, index)

    def _check(self, spec: Spec, expected: torch.Tensor) -> None:
        y = self._call(spec, 0, torch.full_like(expected, torch.nan))
        error, size = (each.float().norm().item() for each in (y - expected, expected))
        exact = self.problem.accumulator == "int" and self.problem.epilogue.exact
        if not error <= (0 if exact else tolerance(spec) * size):
            raise WrongResultError(f"an error of norm {error:.3g}, in a result of norm {size:.3g}")

    def times(self, spec: Spec) -> Times:
        if self._expected is not None:
            self._check(spec, self._expected)
        own, turns = partial(self._call, spec), max(2, self._calls // 2)
        # The first kernel after `prepare` can take half as long again, so the card settles first.
        alone = self._timer.microseconds(own, self._calls, _SETTLING_SECONDS * (self._overhead is None))
        if self._overhead is None:
            self._overhead = self._timer.microseconds(self._company, _CHAIN // 2)
        together = self._timer.microseconds(partial(self._call_in_company, spec), turns)
        time.sleep(_REST * alone * self._calls / 1e6 * self._heats)
        return Times(alone, together - self._overhead)

    def microseconds(self, spec: Spec) -> float:
        return statistics.fmean(self.times(spec))
