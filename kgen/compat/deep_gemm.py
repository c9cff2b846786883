"""DeepGEMM's FP8 GEMM, its casts and its scale layouts."""

from __future__ import annotations

import torch

from kgen import reference
from kgen.activation import Activation
from kgen.checks import FLOATS, checked_tensor
from kgen.compat import _borrow
from kgen.compat._fp8_casts import per_block_cast_to_fp8, per_channel_cast_to_fp8, per_token_cast_to_fp8
from kgen.compat._scale_layouts import (
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size,
)
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import FP8_BLOCK, Format, round_up
from kgen.plain import PlainLayer
from kgen.runtime import arguments
from kgen.runtime.devices import GPUS

__all__ = [
    "align",
    "ceil_div",
    "fp8_gemm_nt",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_tma_aligned_size",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
]

_E4M3, _SCALES = (torch.float8_e4m3fn,), (torch.float32, torch.int32)


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    """`x` rounded up to a multiple of `y`."""
    return round_up(x, y)


def fp8_gemm_nt(
    a: tuple[torch.Tensor, torch.Tensor], b: tuple[torch.Tensor, torch.Tensor], d: torch.Tensor
) -> None:
    """Writes `a @ b.T` to `d`, where `a` [M, K] and `b` [N, K] are pairs of e4m3 values and their scales.

    Scales are float32 for each 128 of K, or packed UE8M0, in any strides. Those of `a` have M rows. Those
    of `b` have ceil(N / 128) rows, or N.
    """
    (x, x_scales), (w, w_scales) = _checked_pair("a", a), _checked_pair("b", b)
    _borrow.checked_tokens("a[0]", x, _E4M3)
    device, tokens, k = _borrow.geometry(x)
    shape = checked_tensor("b[0]", w, _E4M3, None, device).shape
    if len(shape) != 2 or shape[1] != k:
        raise ArgumentError(f"b[0] must have shape [N, {k}]; got {list(shape)}")
    n = shape[0]
    _borrow.check_channels("b[0]", n)
    blocks = (ceil_div(n, FP8_BLOCK),)
    _scale_rows("a[1]", x_scales, k, device, tokens)
    scale_rows = FP8_BLOCK if _scale_rows("b[1]", w_scales, k, device, blocks, (n,)) == blocks else 1
    _borrow.checked_output("d", d, FLOATS, (*tokens, n), device)

    gpu = GPUS[device]
    if gpu is None:
        layer = PlainLayer(Format("fp8"), w, reference.block_scales(w_scales, k))
        d.copy_(reference.linear(Activation(x, x_scales, layer.format, d.dtype), layer))
        return
    w = w.contiguous()
    plan = _borrow.rows_plan(gpu, "fp8", n, k, _borrow.rows_storage(w, k), d.dtype, scale_rows)
    plan.multiply(arguments.weights(w, w_scales), x, x_scales, None, d)


def _checked_pair(name: str, pair: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of values and scales; got {type(pair).__name__}")
    return pair


def _scale_rows(
    name: str, scales: torch.Tensor, k: int, device: torch.device, *choices: tuple[int, ...]
) -> tuple[int, ...]:
    """Checks block scales, and says which of `choices` their leading dimensions are."""
    packed = checked_tensor(name, scales, _SCALES, None, device).dtype == torch.int32
    shape, columns = tuple(scales.shape), ceil_div(k, 4 * FP8_BLOCK if packed else FP8_BLOCK)
    if shape[:-1] not in choices or shape[-1:] != (columns,):
        expected = " or ".join(str([*rows, columns]) for rows in choices)
        raise ArgumentError(f"{name} of {scales.dtype} must have shape {expected}; got {list(shape)}")
    return shape[:-1]
