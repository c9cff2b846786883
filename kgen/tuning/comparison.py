"""A random layer as a user calls it, held against the reference and timed beside its bf16 original."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch

from kgen.common.sizes import ceil_div
from kgen.kernels.problem import Problem
from kgen.ops.products import linear
from kgen.quant import reference
from kgen.quant.quantizing import quantize_plain
from kgen.tuning.timer import Timer
from kgen.weight import Weight

_COLD_BYTES = 200 << 20  # well past any L2: in a model, other layers have evicted a weight by its next use
_MOST_COPIES = 200
_SAMPLE_PRODUCTS = 2e11  # long kernels need fewer calls
_SETTLING_SECONDS = 0.02  # an idle card takes a while to reach its clock


class Measured(NamedTuple):
    error: float  # as a share of the reference's norm
    microseconds: float
    bf16_microseconds: float


class Comparison:
    def __init__(self, problem: Problem) -> None:
        self._floats = torch.randn(problem.n, problem.k, device="cuda", dtype=torch.bfloat16)
        self._plain = quantize_plain(self._floats, problem.format)
        first = Weight._from_plain(self._plain)
        self._weights = [copy.deepcopy(first) for _ in _copies(problem.n * problem.weight_row_bytes)]
        self._originals = [self._floats.clone().T for _ in _copies(self._floats.nbytes)]
        self._timer = Timer()

    def measured(self, m: int) -> Measured:
        x, weights, originals = (
            self._floats.new_empty(m, self._floats.shape[1]).normal_(),
            self._weights,
            self._originals,
        )
        expected = reference.linear(x, self._plain).float()
        error = ((linear(x, weights[0]).float() - expected).norm() / expected.norm()).item()
        calls = int(min(max(len(weights), len(originals)), 2 + _SAMPLE_PRODUCTS / (m * self._floats.numel())))
        ours = self._timer.microseconds(
            lambda i: linear(x, weights[i % len(weights)]), calls, _SETTLING_SECONDS
        )
        bf16 = self._timer.microseconds(lambda i: x @ originals[i % len(originals)], calls, _SETTLING_SECONDS)
        return Measured(error, ours, bf16)


def _copies(size: int) -> range:
    return range(min(_MOST_COPIES, ceil_div(_COLD_BYTES, size) + 1))


def is_usable() -> bool:
    """After a kernel's fault, nothing more runs in this process."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
