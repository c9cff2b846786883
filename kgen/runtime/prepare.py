"""Launches the kernels that quantize or reorder tokens. Callers have checked every argument."""

from __future__ import annotations

import struct
from functools import cache, cached_property

import torch

from kgen.formats import FP8_BLOCK, ceil_div, round_up
from kgen.preparations import GatherSpec, QuantizeSpec, RotateSpec
from kgen.render import Renderable, render
from kgen.runtime.arguments import aligned_rows
from kgen.runtime.driver import Gpu, Launch
from kgen.runtime.usage import needed

_QUANTIZE = struct.Struct("QqQQqqQ")
_GATHER = struct.Struct("QqQQii")
_ROTATE = struct.Struct("QqQQQQQff")


def _padded_rows(x: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Empty bytes, a row for each of x's, that a GEMM can take without a copy."""
    rows = x.new_empty((*x.shape[:-1], round_up(width, 16)), dtype=dtype)
    return rows[..., :width] if width % 16 else rows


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
        self._dtype = torch.int8 if spec.layer.operand == "i8" else torch.float8_e4m3fn
        self._groups = ceil_div(spec.k, FP8_BLOCK) if spec.layer.tokens_grouped else 0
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
            scales, strides = x.new_empty((groups, *tokens), dtype=torch.float32).movedim(0, -1), (1, m)
        if m:
            x, address, pitch = aligned_rows(x, m, k)
            outputs = values.data_ptr(), scales.data_ptr()
            self._launch(m, 1, _QUANTIZE.pack(address, pitch, *outputs, *strides, static_scale))
        return values, scales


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
            packed = _ROTATE.pack(address, pitch, permutation, signs, boundaries, *outputs, eps, gain)
            # Every block reads its whole row, so a row is shared out only while the card has room.
            self._launch(m, min(self._spans, self._blocks_wanted // m or 1), packed)
        return values, norms


class Gatherer(Launcher):
    def __init__(self, gpu: Gpu, spec: GatherSpec) -> None:
        self._k, self._threads, self._blocks_wanted = spec.k, spec.threads, gpu.sm_count
        super().__init__(gpu, spec)

    def __call__(self, x: torch.Tensor, columns: int, width: int) -> torch.Tensor:
        """[..., width], given the address of a Weight's stored columns."""
        m, octets = x.numel() // self._k, width // 8
        gathered = x.new_empty((*x.shape[:-1], width))
        if m:
            x, address, pitch = aligned_rows(x, m, self._k)
            spans = min(ceil_div(octets, self._threads), self._blocks_wanted // m or 1)
            self._launch(m, spans, _GATHER.pack(address, pitch, columns, gathered.data_ptr(), octets, spans))
        return gathered


gatherer = cache(Gatherer)
quantizer = cache(Quantizer)
rotator = cache(Rotator)
