"""Checks and times candidates as a model would run them: in a graph, each call on a cold weight."""

from __future__ import annotations

import copy
import statistics
import time
from functools import cache

import torch

from kgen.activation import Activation
from kgen.common.sizes import ceil_div
from kgen.kernels.mainloops import Spec
from kgen.kernels.problem import Problem
from kgen.kernels.routing import weights_read
from kgen.ops.products import quantize_activation
from kgen.quant import reference
from kgen.quant.quantizing import quantize_plain
from kgen.runtime.arguments import TORCH_TYPES
from kgen.runtime.binding import Choose, ExpertBinding, bound
from kgen.weight import Weight

_COLD_BYTES = 160 << 20  # three times the largest L2
_MOST_COPIES = 160
_CHAIN = 64  # calls to a sample: blocks that launch early take a while to settle on their SMs
_SAMPLE_FLOPS, _SAMPLE_BYTES = 4e11, 1e9  # long kernels need fewer
_SETTLING_SECONDS = 0.01
_TOLERANCE = 0.01  # for float sums: several times the rounding to bf16


class WrongResultError(Exception):
    pass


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
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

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
        self._unsettled = True
        torch.cuda.synchronize()

    def _call(self, spec: Spec, index: int, out: torch.Tensor | None = None) -> torch.Tensor:
        w = self._weights[index % len(self._weights)]
        binding, pinned = bound(w, self.problem.epilogue), _always(spec)
        if isinstance(binding, ExpertBinding):
            return binding.grouped_linear(self._x, w, self._offsets[index], None, None, out, None, pinned)
        return binding.linear(self._x, w, None, out, None, pinned)

    def _check(self, spec: Spec) -> None:
        if self._expected is None:
            self._call(spec, 0)  # which loads it
            return
        y = self._call(spec, 0, torch.full_like(self._expected, torch.nan))
        error, size = (each.float().norm().item() for each in (y - self._expected, self._expected))
        exact = self.problem.accumulator == "int" and self.problem.epilogue.exact
        if not error <= (0 if exact else _TOLERANCE * size):
            raise WrongResultError(f"an error of norm {error:.3g}, in a result of norm {size:.3g}")

    def microseconds(self, spec: Spec, samples: int = 3) -> float:
        # Each graph takes over the last one's memory. PyTorch frees none while it captures.
        graph, pool = torch.cuda.CUDAGraph(), self._graph.pool() if self._graph else None
        events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
        with torch.cuda.stream(self._stream):
            self._check(spec)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            for index in range(self._calls):
                self._call(spec, index)
            graph.capture_end()
            self._graph = graph
            # The first kernel after `prepare` can take half as long again, so the card settles first.
            settled = time.monotonic() + _SETTLING_SECONDS * self._unsettled
            while time.monotonic() < settled:
                graph.replay()
                self._stream.synchronize()
            self._unsettled = False
            for event in events:
                graph.replay()
                event.record()
        self._stream.synchronize()
        times = (start.elapsed_time(end) for start, end in zip(events, events[1:], strict=False))
        return 1e3 * statistics.median(times) / self._calls
