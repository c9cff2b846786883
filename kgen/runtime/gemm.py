"""Launches GEMMs. Callers have checked every argument."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache, lru_cache

import torch

from kgen.common.forks import delaying_forks
from kgen.errors import ArgumentError
from kgen.formats import MAX_M
from kgen.jit.driver import Gpu
from kgen.kernels.mainloops import MmaSpec, Spec, late_trigger
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import ExpandSpec
from kgen.kernels.render import render
from kgen.runtime.arguments import NOTHING, Weights, aligned_rows, output_pitch, overlaps, strided
from kgen.runtime.boxes import Boxes
from kgen.runtime.prepare import First
from kgen.runtime.usage import needed
from kgen.select import dispatch

TORCH_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

_PARAMS = struct.Struct("72sQq24s24sQqQii?23x")  # templates/gemm.cuh, after the tensor maps
_EXPAND = struct.Struct("QqQQq")
_MAX_SCALE_STRIDE = 1 << 20  # a tile's block scales are addressed with 32 bits
_MAX_BLOCKS = (1 << 31) - 1

# From tokens, their address, their scales and a bias, to a new output.
Repeat = Callable[[torch.Tensor, int, torch.Tensor | None, torch.Tensor | None], torch.Tensor]


class Gemm:
    """One specialization, loaded on one card. What a launch needs of the spec is read off once."""

    def __init__(self, gpu: Gpu, spec: Spec) -> None:
        problem = spec.problem
        self.spec = spec
        self.takes_floats = dispatch.takes_floats(spec)
        with needed(problem):
            self._launch = gpu.load(render(spec))
        self._n, self._out_dtype, self._grouped = (
            problem.n,
            TORCH_TYPES[problem.out_dtype],
            problem.tokens_grouped,
        )
        self._out_alignment = spec.out_alignment
        self._operand_bytes = problem.operand_row_bytes
        self._sms = gpu.sm_count
        self._launcher = lru_cache(maxsize=256)(self._new_launcher)
        self._boxes = None if isinstance(spec, MmaSpec) else Boxes(gpu, spec)
        self._expand = None
        if problem.preparation == "expand" and not spec.fused:
            expand = ExpandSpec(problem.arch, problem.k)
            with needed(problem):
                self._expand = gpu.load(render(expand)), expand.rows

    def __call__(
        self,
        w: Weights,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None,
        out: torch.Tensor | None,
        routes: torch.Tensor | None = None,
        first: First | None = None,
    ) -> torch.Tensor:
        """`x` has at least one token. `scales` has its leading dimensions, and then any groups.

        A problem of experts takes contiguous int32 `routes`, and leaves the rows that they omit as they are.
        `first` makes the operands and their scales, if x is not those already.
        """
        *tokens, width = x.shape
        m, n = x.numel() // width, self._n
        result, out_pitch = out, None
        if out is not None and not overlaps(out, x, scales, bias, routes, *w.tensors):
            out_pitch = output_pitch(out, m, n, self._out_alignment)
        if result is None or out_pitch is None:
            result, out_pitch = x.new_empty(*tokens, n, dtype=self._out_dtype), n
            if out is not None and routes is not None:
                result.copy_(out)
        x, address, pitch = aligned_rows(x, m, width)
        scales = None if scales is None else self._by_token(scales, m)
        biases, routing = strided(bias, routes is not None), 0 if routes is None else routes.data_ptr()
        launch = self._launcher(m, x.itemsize, first)
        launch(w, x, address, pitch, strided(scales), biases, result.data_ptr(), out_pitch, routing)
        return result if out is None or result is out else out.copy_(result)

    def repeated(self, w: Weights, like: torch.Tensor, first: First | None) -> Repeat:
        """A quicker call, for tokens of `like`'s shape and type that are dense from an aligned address."""
        *tokens, width = like.shape
        m, n, pitch, by_token = like.numel() // width, self._n, width * like.itemsize, self._by_token
        launch, sizes = self._launcher(m, like.itemsize, first), (*tokens, n)
        # PyTorch takes a microsecond longer over a tuple of sizes, and again over a dtype.
        dtype = None if like.dtype is self._out_dtype else self._out_dtype

        def call(
            x: torch.Tensor, address: int, scales: torch.Tensor | None, bias: torch.Tensor | None
        ) -> torch.Tensor:
            out = x.new_empty(*sizes) if dtype is None else x.new_empty(*sizes, dtype=dtype)
            token_scales = NOTHING if scales is None else strided(scales := by_token(scales, m))
            biases = NOTHING if bias is None else strided(bias)
            launch(w, x, address, pitch, token_scales, biases, out.data_ptr(), n, 0)
            return out

        return call

    def _by_token(self, scales: torch.Tensor, m: int) -> torch.Tensor:
        if scales.dim() != 1 + self._grouped:
            scales = scales.reshape((m, -1) if self._grouped else m)
        if self._grouped and scales.stride(0) > _MAX_SCALE_STRIDE:
            return scales.clone(memory_format=torch.contiguous_format)
        return scales

    def _new_launcher(self, m: int, itemsize: int, first: First | None) -> Callable[..., None]:
        """Launches `first`, any expansion and the GEMM. They share one scratch tensor, made like x."""
        blocks = self.spec.grid(m, self._sms)
        late = late_trigger(self.spec, blocks, self._sms)
        if blocks > _MAX_BLOCKS:
            raise ArgumentError(f"m must fit {_MAX_BLOCKS} tiles of {self.spec.name}; got {m}")
        gemm, pack, operand_bytes = self._launch, _PARAMS.pack, self._operand_bytes
        short_tokens, maps = self._boxes.for_tokens(m) if self._boxes else (0, None)
        expand, expand_blocks = (self._expand[0], -(-m // self._expand[1])) if self._expand else (None, 0)
        expanded_bytes = m * operand_bytes if expand else 0
        scratch_size = (expanded_bytes + (first.scratch_bytes(m) if first else 0)) // itemsize
        prepare = first and first.into

        def launch(
            w: Weights,
            x: torch.Tensor,
            address: int,
            pitch: int,
            scales: bytes,
            bias: bytes,
            out: int,
            out_pitch: int,
            routes: int,
        ) -> None:
            if scratch_size:
                scratch = x.new_empty(scratch_size)
                start = scratch.data_ptr()
                if prepare:
                    pitch, scales = prepare(address, pitch, m, start + expanded_bytes)
                    address = start + expanded_bytes
                if expand:
                    expand(expand_blocks, 1, _EXPAND.pack(address, pitch, w.token_codebook, start, m))
                    address, pitch = start, operand_bytes
            packed = pack(
                w.packed, address, pitch, scales, bias, out, out_pitch, routes, m, short_tokens, late
            )
            gemm(blocks, 1, maps(w.address, address, pitch, out, out_pitch) + packed if maps else packed)

        return launch


loaded = cache(Gemm)


@cache
def _compile_call(gpu: Gpu, spec: Spec, floats: bool) -> None:
    gpu.compile_ahead([render(kernel) for kernel in dispatch.kernels_for(spec, floats)])


class Plan:
    """A problem on one card: finds the GEMM for each M."""

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.gpu, self.problem = gpu, problem
        self.gemm = lru_cache(maxsize=256)(self._gemm)

    @delaying_forks()
    def _gemm(self, m: int, floats: bool) -> Gemm:
        if m > MAX_M:
            raise ArgumentError(f"x must have at most {MAX_M} tokens; got {m}")
        spec = dispatch.dispatch_table(self.problem, floats).choose(m, self.gpu.sm_count)
        _compile_call(self.gpu, spec, floats)
        return loaded(self.gpu, spec)

    def multiply(
        self,
        w: Weights,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The product for any number of tokens that need no quantizing. The drop-ins enter here."""
        if m := x.numel() // x.shape[-1]:
            return self.gemm(m, False)(w, x, scales, bias, out)
        return self.empty(x, out)

    def empty(self, x: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        shape = (*x.shape[:-1], self.problem.n)
        return x.new_empty(shape, dtype=TORCH_TYPES[self.problem.out_dtype]) if out is None else out


plan = cache(Plan)
