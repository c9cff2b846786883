"""BitNet's W2A8 GPU kernel, and the converter to its weight layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, INTEGERS, checked_matrix, checked_output, checked_tensor
from kgen.common.sizes import checked_size, float_name
from kgen.common.tensors import check_range
from kgen.compat import _borrow
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format
from kgen.formats.weights.bitnet import from_tiles, to_tiles
from kgen.formats.weights.borrowed import laid_out
from kgen.jit.driver import Gpu
from kgen.kernels.compat import bitnet_parts, bitnet_problem
from kgen.quant import reference
from kgen.quant.plain import PlainWeight
from kgen.runtime import arguments, call
from kgen.runtime.devices import gpu_for

__all__ = ["bitnet_int8xint2_linear", "convert_weight_int8_to_int2"]

_INT8, _BYTES = (torch.int8,), (torch.int8, torch.uint8)


def convert_weight_int8_to_int2(weight: torch.Tensor) -> torch.Tensor:
    """Packs [N, K] integers from -2 to 1 as int8 [N, K / 4], on the same device."""
    weight = checked_matrix("weight", weight, INTEGERS, "N, K")
    n, k = weight.shape
    _check_tiles("weight", n, k)
    check_range("weight", weight, -2, 1)
    return to_tiles(weight)


def bitnet_int8xint2_linear(
    input0: torch.Tensor,
    input1: torch.Tensor,
    s: torch.Tensor,
    ws: torch.Tensor,
    ret: torch.Tensor | None = None,
    *,
    parts: Sequence[int] | None = None,
) -> torch.Tensor:
    """`(input0 @ W.T) / s * ws[part]`, for int8 tokens [..., K] and a packed weight [N, K / 4].

    `s` holds a scale for each token, or one for all. `parts` lists the counts of rows that share each of
    `ws`; by default they are the original kernel's equal parts. The result is `ret`, or else bfloat16.
    """
    input0 = _borrow.checked_tokens("input0", input0, _INT8)
    device, tokens, k = _borrow.geometry(input0)
    input1 = checked_tensor("input1", input1, _BYTES, None, device)
    stored = input1.shape
    if len(stored) != 2 or 4 * stored[1] != k:
        raise ArgumentError(f"input1 must have shape [N, K / 4] with K = {k}; got {list(stored)}")
    n = stored[0]
    _check_tiles("input1", n, k)
    parts = bitnet_parts(n, k) if parts is None else _checked_parts(parts, n)
    s = _borrow.checked_scales("s", s, tokens, device)
    ws = checked_tensor("ws", ws, FLOATS, None, device)
    if ws.dim() != 1:
        ws = ws.flatten()
    if ws.numel() < len(parts):
        raise ArgumentError(f"ws must hold a scale for each of the parts {list(parts)}; got {ws.numel()}")
    out_dtype = torch.bfloat16
    if ret is not None:
        out_dtype = checked_output("ret", ret, FLOATS, (*tokens, n), device).dtype

    gpu = gpu_for(device)
    if gpu is None:
        tiles = laid_out(Format("w2a8"), "bitnet", tuple(accumulate(parts[:-1])))
        x = Activation(input0, s.float().reshape(tokens), tiles.format, out_dtype)
        y = reference.linear(x, PlainWeight(tiles, from_tiles(input1), ws.float()))
        return y if ret is None else ret.copy_(y)
    weights = arguments.weights(_borrow.aligned(input1), ws)
    return _plan(gpu, parts, k, out_dtype).multiply(weights, input0, s, None, ret)


@lru_cache(maxsize=1024)
def _plan(gpu: Gpu, parts: tuple[int, ...], k: int, out_dtype: torch.dtype) -> call.Plan:
    return call.plan(gpu, bitnet_problem(gpu.arch, parts, k, float_name("ret", out_dtype)))


def _check_tiles(name: str, n: int, k: int) -> None:
    if n % 16 or k % 32 or not n * k:
        raise ArgumentError(
            f"{name} must fill BitNet's tiles, with N a positive multiple of 16 and K of 32; "
            f"got N = {n} and K = {k}"
        )


def _checked_parts(parts: Sequence[int], n: int) -> tuple[int, ...]:
    if not isinstance(parts, list | tuple):
        raise ArgumentTypeError(f"parts must be a list of row counts; got {parts!r}")
    counts = tuple([checked_size("each of parts", count, 1, n) for count in parts])
    if sum(counts) != n:
        raise ArgumentError(f"parts must add up to N = {n}; got {list(counts)}")
    return counts
