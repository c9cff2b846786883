"""Launches the kernels that quantize or reorder tokens. Callers have checked every argument."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from kgen.common.forks import cached_property
from kgen.formats import FP8_BLOCK, ceil_div, round_up
from kgen.jit.driver import Gpu, Launch
from kgen.kernels.prologues import GatherSpec, PickSpec, QuantizeSpec, RotateSpec
from kgen.kernels.render import Renderable, render
from kgen.runtime.arguments import NOTHING, aligned_rows, float_scales, scale_pitch
from kgen.runtime.usage import needed

_QUANTIZE = struct.Struct("QqQQqqQ")
_GATHER = struct.Struct("QqQQii")
_PICK = struct.Struct("QqQQQqqQii")
_ROTATE = struct.Struct("QqQQQQQff")


def _padded_rows(x: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Empty bytes, a row for each of x's, that a GEMM can take without a copy."""
    rows = x.new_empty((*x.shape[:-1], round_up(width, 16)), dtype=dtype)
    return rows[..., :width] if width % 16 else rows


# From tokens at an address with their pitch, their count and a scratch address, to the pitch of the operands
# that it leaves there, and their scales as a GEMM takes them.
Into = Callable[[int, int, int, int], tuple[int, bytes]]


class First(NamedTuple):
    """A kernel that runs just ahead of a GEMM. It makes no tensors, which cost more than its launch."""

    scratch_bytes: Callable[[int], int]  # for a number of tokens
    into: Into


class Launcher:
    """Loads its kernel at the first launch, so that an empty batch compiles nothing."""

    def __init__(self, gpu: Gpu, spec: Renderable) -> None:
        self._gpu, self._spec = gpu, spec

    @cached_property
    def _launch(self) -> Launch:
        with needed(self._spec):
            return self._gpu.load(render(self._spec))


class Quantizer(Launcher):
    def __init__(self, gpu: Gpu, spec: QuantizeSpec) -> None:
        self._k = spec.k
        self._dtype = torch.int8 if spec.problem.operand == "i8" else torch.float8_e4m3fn
        self._groups = ceil_div(spec.k, FP8_BLOCK) if spec.problem.tokens_grouped else 0
        super().__init__(gpu, spec)

    def __call__(
        self, x: torch.Tensor, static_scale: int = 0, *, row_major: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Values and scales. Block scales lie token by token within a group, as the GEMM likes them.

        `static_scale` is the address of a Weight's input scale, if it has one.
        """
        k, groups, tokens = self._k, self._groups, x.shape[:-1]
        m = x.numel() // k
        values = _padded_rows(x, k, self._dtype)
        if not groups:
            scales, strides = x.new_empty(tokens, dtype=torch.float32), (1, 0)
        elif row_major:
            scales, strides = x.new_empty((*tokens, groups), dtype=torch.float32), (groups, 1)
        else:
            strides = 1, scale_pitch(m)
            scales = x.new_empty_strided((m, groups), strides, dtype=torch.float32).view(*tokens, groups)
        if m:
            x, address, pitch = aligned_rows(x, m, k)
            outputs = values.data_ptr(), scales.data_ptr()
            self._launch(m, 1, _QUANTIZE.pack(address, pitch, *outputs, *strides, static_scale))
        return values, scales

    def first(self, static_scale: int) -> First:
        width, groups = round_up(self._k, 16), self._groups or 1

        def into(address: int, pitch: int, m: int, scratch: int) -> tuple[int, bytes]:
            scales = scratch + m * width
            packed = _QUANTIZE.pack(address, pitch, scratch, scales, 1, scale_pitch(m), static_scale)
            self._launch(m, 1, packed)
            return width, float_scales(scales, m)

        return First(lambda m: m * width + 4 * groups * scale_pitch(m), into)


class Rotator(Launcher):
    def __init__(self, gpu: Gpu, spec: RotateSpec) -> None:
        self._k, self._spans, self._blocks_wanted = spec.k, spec.spans, 2 * gpu.sm_count
        super().__init__(gpu, spec)

    def __call__(
        self, x: torch.Tensor, permutation: int, signs: int, boundaries: int, eps: float, gain: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Packed codes and norms, given the addresses of the rotation's contiguous tensors."""
        k = self._k
        m = x.numel() // k
        values = _padded_rows(x, (k + 1) // 2, torch.uint8)
        norms = x.new_empty(x.shape[:-1], dtype=torch.float32)
        if m:
            x, address, pitch = aligned_rows(x, m, k)
            outputs = values.data_ptr(), norms.data_ptr()
            self._run(m, _ROTATE.pack(address, pitch, permutation, signs, boundaries, *outputs, eps, gain))
        return values, norms

    def first(self, permutation: int, signs: int, boundaries: int, eps: float, gain: float) -> First:
        width = round_up((self._k + 1) // 2, 16)

        def into(address: int, pitch: int, m: int, scratch: int) -> tuple[int, bytes]:
            norms = scratch + m * width
            self._run(
                m, _ROTATE.pack(address, pitch, permutation, signs, boundaries, scratch, norms, eps, gain)
            )
            return width, float_scales(norms, m)

        return First(lambda m: m * (width + 4), into)

    def _run(self, m: int, packed: bytes) -> None:
        # Every block reads its whole row, so a row is shared out only while the card has room.
        self._launch(m, min(self._spans, self._blocks_wanted // m or 1), packed)


class Gatherer(Launcher):
    def __init__(self, gpu: Gpu, spec: GatherSpec) -> None:
        self._k, self._threads, self._blocks_wanted = spec.k, spec.threads, gpu.sm_count
        super().__init__(gpu, spec)

    def __call__(self, x: torch.Tensor, columns: int, width: int) -> torch.Tensor:
        """[..., width], given the address of a Weight's stored columns."""
        gathered = x.new_empty((*x.shape[:-1], width))
        if m := x.numel() // self._k:
            x, address, pitch = aligned_rows(x, m, self._k)
            self.first(columns, width).into(address, pitch, m, gathered.data_ptr())
        return gathered

    def first(self, columns: int, width: int) -> First:
        octets = width // 8

        def into(address: int, pitch: int, m: int, scratch: int) -> tuple[int, bytes]:
            spans = min(ceil_div(octets, self._threads), self._blocks_wanted // m or 1)
            self._launch(m, spans, _GATHER.pack(address, pitch, columns, scratch, octets, spans))
            return 2 * width, NOTHING

        return First(lambda m: m * 2 * width, into)


class Picker(Launcher):
    def __call__(
        self, x: torch.Tensor, scales: torch.Tensor | None, rows: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Rows `rows` of the matrix x, and of its scales. There is at least one."""
        (tokens, width), m = x.shape, len(rows)
        values = x.new_empty((m, round_up(width * x.itemsize, 16) // x.itemsize))
        picked, scaling, words = None, (0, 0, 0, 0), 0
        if scales is not None:
            picked = scales.new_empty((*scales.shape[1:], m)).movedim(-1, 0)
            scaling = scales.data_ptr(), scales.stride(0), scales.stride(-1), picked.data_ptr()
            words = picked.numel() // m
        x, address, pitch = aligned_rows(x, tokens, width)
        packed = _PICK.pack(address, pitch, rows.data_ptr(), values.data_ptr(), *scaling, tokens, words)
        self._launch(m, 1, packed)
        return values[:, :width], picked


@cache
def picker(gpu: Gpu, row_bytes: int) -> Picker:
    return Picker(gpu, PickSpec(gpu.arch, row_bytes))


gatherer = cache(Gatherer)
quantizer = cache(Quantizer)
rotator = cache(Rotator)
