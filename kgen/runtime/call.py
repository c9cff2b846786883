"""Launches a call's steps. Callers have checked every argument."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from math import prod
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from kgen.common.forks import delaying_forks
from kgen.common.sizes import MAX_M, ceil_div, round_up
from kgen.errors import ArgumentError
from kgen.jit.driver import Gpu
from kgen.kernels.mainloops import Spec
from kgen.kernels.params import GEMM_PARAMS, NOTHING
from kgen.kernels.problem import Problem
from kgen.kernels.prologues.base import Site, Step, scale_pitch
from kgen.kernels.render import render
from kgen.kernels.steps import Input, steps
from kgen.runtime.arguments import TORCH_TYPES, Weights, aligned_rows, output_pitch, overlaps, strided
from kgen.runtime.usage import loaded_kernel, needed
from kgen.select.dispatch import dispatch_table

_MAX_SCALE_STRIDE = 1 << 20  # a tile's block scales are addressed with 32 bits
_MAX_BLOCKS = (1 << 31) - 1
_LINE = 128  # TMA reads operands fastest from a multiple of this

Tensor = torch.Tensor
# From weights, x, its scales, a bias and `out`, and for experts routes and any further named
# arguments of the prologues, to the output.
Run = Callable[..., Tensor]


class Call:
    """The steps of one spec for one kind of input, loaded on one card."""

    def __init__(self, gpu: Gpu, spec: Spec, input: Input) -> None:
        self._gpu, self._spec = gpu, spec
        *self._prologues, _ = kernels = steps(spec, input)
        with needed(spec.problem):
            gpu.compile_ahead(list(map(render, kernels)))
            self._gemm = gpu.load(render(spec))
        self._launches = [loaded_kernel(gpu, each, spec.carveout_for(each)) for each in self._prologues]

    def for_shape(self, shape: tuple[int, ...], dtype: torch.dtype, picked_rows: int = 0) -> Run:
        """For an x of this shape, with at least one token. Rows that `routes` omits stay as they are.

        The output has a row for each token, unless `picked_rows` says how many a routing makes of them.
        """
        gpu, spec, problem = self._gpu, self._spec, self._spec.problem
        *leading, width = shape
        tokens, n = prod(leading), problem.out_n
        m, sizes = (picked_rows, (picked_rows, n)) if picked_rows else (tokens, (*leading, n))
        blocks = spec.grid(m, gpu.sm_count)
        if blocks > _MAX_BLOCKS:
            raise ArgumentError(f"m must fit {_MAX_BLOCKS} tiles of {spec.name}; got {m}")
        late, top_k = spec.late_trigger(blocks, gpu.sm_count), m // tokens
        short_tokens, maps = spec.tensor_maps(gpu.tensor_map, m)
        prologues, scratch_bytes = self._placed(tokens, m)
        launches, workspace = spec.launches(m, gpu.sm_count), round_up(scratch_bytes, _LINE)
        if launches and launches.workspace_bytes:
            scratch_bytes = workspace + launches.workspace_bytes
        scratch_size, dense_pitch = ceil_div(scratch_bytes, dtype.itemsize), width * dtype.itemsize
        gemm, pack = self._gemm, GEMM_PARAMS.pack
        alignment, grouped = spec.out_alignment, problem.tokens_grouped
        # PyTorch takes a microsecond longer over a tuple of sizes, and again over a dtype.
        out_dtype = None if TORCH_TYPES[problem.out_dtype] is dtype else TORCH_TYPES[problem.out_dtype]

        def run(
            w: Weights,
            x: Tensor,
            scales: Tensor | None,
            bias: Tensor | None,
            out: Any,
            routes: Tensor | None = None,
            given: dict[str, Any] | None = None,
        ) -> Tensor:
            result, out_pitch = out, None
            if out is not None and not overlaps(out, w, x, scales, bias, routes):
                out_pitch = output_pitch(out, m, n, alignment)
            if out_pitch is None:
                result = x.new_empty(*sizes) if out_dtype is None else x.new_empty(*sizes, dtype=out_dtype)
                out_pitch = n
                if out is not None and routes is not None:
                    result.copy_(out)
            address, pitch = x.data_ptr(), dense_pitch
            if (address | pitch) & 15 or not x.is_contiguous():
                x, address, pitch = aligned_rows(x, tokens, width)
            token_scales = (
                NOTHING if scales is None else strided(scales := _by_token(scales, tokens, grouped))
            )
            biases = NOTHING if bias is None else strided(bias, routes is not None)

            start = 0
            if scratch_size:  # the steps share one scratch tensor, since making one costs more than a launch
                scratch = x.new_empty(scratch_size)
                start, named = scratch.data_ptr(), w.named if given is None else {**w.named, **given}
                for step, offset, scales_offset, step_pitch in prologues:
                    token_scales = step(
                        address, pitch, token_scales, start + offset, start + scales_offset, named
                    )
                    address, pitch = start + offset, step_pitch
            target, routing, wide = result.data_ptr(), 0, False
            if routes is not None:
                routing, wide = routes.data_ptr(), routes.itemsize == 8
            packed = pack(
                w.packed,
                address,
                pitch,
                token_scales,
                biases,
                target,
                out_pitch,
                routing,
                m,
                short_tokens,
                top_k,
                wide,
                late,
            )
            if maps:
                packed = maps(w.address, address, pitch, target, out_pitch) + packed
            if launches:
                for own_blocks, prefix in launches.each:
                    gemm(own_blocks, 1, prefix(start + workspace) + packed)
            else:
                gemm(blocks, 1, packed)
            y: Tensor = result if out is None or result is out else out.copy_(result)
            return y

        return run

    def _placed(self, tokens: int, m: int) -> tuple[list[tuple[Step, int, int, int]], int]:
        """Each prologue with the offsets of its output and scales and its pitch, and the scratch's size."""
        problem, placed, end = self._spec.problem, [], 0
        columns = problem.activations.scale_columns(problem.k)
        for prologue, launch in zip(self._prologues, self._launches):
            rows, pitch = m if prologue.picks_rows else tokens, prologue.out_pitch(problem.k)
            site = Site(launch, self._gpu.sm_count, tokens, rows, problem.k, columns, 1, scale_pitch(rows))
            offset = round_up(end, _LINE)
            placed.append((prologue.step(site), offset, offset + rows * pitch, pitch))
            end = offset + rows * pitch + 4 * columns * scale_pitch(rows) * prologue.writes_scales
            tokens = rows
        return placed, end


def _by_token(scales: Tensor, tokens: int, grouped: bool) -> Tensor:
    if scales.dim() != 1 + grouped:
        scales = scales.reshape((tokens, -1) if grouped else tokens)
    if grouped and scales.stride(0) > _MAX_SCALE_STRIDE:
        return scales.clone(memory_format=torch.contiguous_format)
    return scales


loaded = cache(Call)


@lru_cache(maxsize=1 << 14)
@delaying_forks()
def chosen(gpu: Gpu, problem: Problem, m: int, may_quantize: bool) -> Spec:
    if m > MAX_M:
        raise ArgumentError(f"x must have at most {MAX_M} tokens; got {m}")
    return dispatch_table(problem, may_quantize).choose(m, gpu.sm_count)


class _KeepsRuns(Protocol):
    def forget_runs(self) -> None: ...


_keepers: WeakValueDictionary[int, _KeepsRuns] = WeakValueDictionary()


def keeps_runs(keeper: _KeepsRuns) -> None:
    _keepers[id(keeper)] = keeper


def forget_choices() -> None:
    """For when the tuning tables have changed. It costs a warm call nothing, as a check of them would."""
    chosen.cache_clear()
    for reference in _keepers.valuerefs():  # a copy, since other threads may be adding
        if keeper := reference():
            keeper.forget_runs()


def empty_run(problem: Problem, sizes: tuple[int, ...]) -> Run:
    """For no tokens, which need no kernel."""
    dtype = TORCH_TYPES[problem.out_dtype]
    return lambda w, x, scales, bias, out, *_: x.new_empty(sizes, dtype=dtype) if out is None else out


class Plan:
    """A drop-in's problem on one card. Its tokens need no quantizing."""

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.gpu, self.problem = gpu, problem
        self.run_for = lru_cache(maxsize=256)(self._run_for)
        keeps_runs(self)

    def forget_runs(self) -> None:
        self.run_for.cache_clear()

    def _run_for(self, shape: tuple[int, ...], dtype: torch.dtype, typical_m: int = 0) -> Run:
        """`typical_m`, if given, chooses the kernel."""
        if not (m := prod(shape[:-1])):
            return empty_run(self.problem, (*shape[:-1], self.problem.n))
        spec = chosen(self.gpu, self.problem, typical_m or m, False)
        return loaded(self.gpu, spec, Input(not self.problem.activations.quantized)).for_shape(shape, dtype)

    def multiply(
        self,
        w: Weights,
        x: Tensor,
        scales: Tensor | None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        return self.run_for(x.shape, x.dtype)(w, x, scales, bias, out)


plan = cache(Plan)
