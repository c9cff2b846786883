"""Tensors as kernels take them. The structs here mirror templates/strided.cuh and gemm.cuh."""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch

from kgen.errors import ArgumentError
from kgen.formats import round_up

_STRIDED = struct.Struct("Qiiii")
_WEIGHTS = struct.Struct("QQ24sQQQf4x")
_STRIDED_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3}
_MAX_STRIDE = (1 << 31) - 1
NOTHING = _STRIDED.pack(0, 0, 0, 0, 0)


def strided(tensor: torch.Tensor | None, by_expert: bool = False) -> bytes:
    """Describes a vector, or a matrix of scales with a column for each group. One value is broadcast.

    With `by_expert`, the first dimension comes before those.
    """
    if tensor is None:
        return NOTHING
    size, strides = tensor.element_size(), (*tensor.stride(), 0, 0)
    expert_stride, stride, group_stride = strides[:3] if by_expert else (0, *strides[:2])
    if tensor.numel() == (len(tensor) if by_expert else 1):
        stride = group_stride = 0
    if max(stride, group_stride, expert_stride) * size > _MAX_STRIDE:
        raise ArgumentError(f"scales and biases must have strides below 2 GiB; got {list(tensor.stride())}")
    kind = _STRIDED_TYPES[tensor.dtype]
    return _STRIDED.pack(tensor.data_ptr(), stride * size, group_stride * size, kind, expert_stride * size)


def scale_pitch(m: int) -> int:
    """Each group's scales start on 16 bytes, so that a bulk copy can take them."""
    return round_up(m, 4)


def float_scales(address: int, m: int) -> bytes:
    """Describes float32 scales that lie as [groups, scale_pitch(m)]."""
    return _STRIDED.pack(address, 4, 4 * scale_pitch(m), 0, 0)


class Weights(NamedTuple):
    """A problem's weights for one launch. Whoever makes this keeps the tensors alive until then."""

    packed: bytes
    address: int
    token_codebook: int
    tensors: tuple[torch.Tensor | None, ...]


def weights(
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    codebooks: tuple[torch.Tensor | None, ...] = (),
    steps: torch.Tensor | float = 1.0,
    *,
    groups: torch.Tensor | None = None,
    by_expert: bool = False,
) -> Weights:
    """`codes` is contiguous, and aligned as the problem's storage says; codebooks are 16-byte aligned.

    `codebooks` and `steps` hold the weight's and then the token's, or `steps` is their product.
    """
    address = codes.data_ptr()
    own, token = (0 if book is None else book.data_ptr() for book in (*codebooks, None, None)[:2])
    steps_address, step = (steps.data_ptr(), 0.0) if isinstance(steps, torch.Tensor) else (0, steps)
    scaling = 0 if groups is None else groups.data_ptr(), strided(scales, by_expert)
    packed = _WEIGHTS.pack(address, *scaling, own, token, steps_address, step)
    return Weights(packed, address, token, (codes, scales, groups, *codebooks))


def aligned_rows(x: torch.Tensor, m: int, width: int) -> tuple[torch.Tensor, int, int]:
    """`x` as `m` dense rows that each start on a multiple of 16 bytes, with their address and pitch."""
    size = x.element_size()
    if x.is_contiguous():
        address, pitch = x.data_ptr(), width * size
        if not (address | pitch) & 15:
            return x, address, pitch
    x = x.detach().reshape(m, width)
    padded = round_up(width * size, 16)
    address, pitch = x.data_ptr(), x.stride(0) * size if m > 1 else padded
    if (address | pitch) & 15 or pitch < padded or (width > 1 and x.stride(1) != 1):
        x = x.new_empty((m, padded // size))[:, :width].copy_(x)
        address, pitch = x.data_ptr(), padded
    return x, address, pitch


def output_pitch(out: torch.Tensor, m: int, n: int, alignment: int) -> int | None:
    """The distance between `out`'s rows in elements, or None if a kernel cannot write it in place."""
    pitch = n
    if not out.is_contiguous():
        try:
            matrix = out.view(m, n)
        except RuntimeError:
            return None
        pitch = matrix.stride(0) if m > 1 else n
        if (n > 1 and matrix.stride(1) != 1) or pitch < n:
            return None
    return None if (out.data_ptr() | pitch * out.element_size()) % alignment else pitch


def overlaps(out: torch.Tensor, *others: torch.Tensor | None) -> bool:
    start, end = _span(out)
    spans = (_span(other) for other in others if other is not None)
    return any(first < end and start < last for first, last in spans)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()
