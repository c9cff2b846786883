"""InfiniCore's W8A8 operators, as functions on tensors."""

from __future__ import annotations

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_float_type, checked_tensor
from kgen.compat import _borrow
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.activations.int8 import quantize_int8
from kgen.quant import reference
from kgen.quant.plain import PlainWeight
from kgen.runtime import arguments
from kgen.runtime.devices import gpu_for

__all__ = ["per_token_quant_int8", "scaled_mm"]

_INT8 = (torch.int8,)


def per_token_quant_int8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 values [..., K], and float32 scales [..., 1]."""
    x = _borrow.checked_tokens("x", x, FLOATS)
    gpu = gpu_for(x.device)
    if gpu is None:
        values, scales = quantize_int8(x)
    else:
        values, scales = _borrow.quantizer(gpu, "w8a8", x.shape[-1], x.dtype)(x, _borrow.NO_STATIC_SCALE)
    return values.contiguous(), scales.unsqueeze(-1)


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`(a @ b) * scale_a * scale_b + bias`, for int8 `a` [..., K] and `b` [K, N].

    `b` is read in place when it is column-major, and is otherwise transposed on each call.
    """
    a = _borrow.checked_tokens("a", a, _INT8)
    device, tokens, k = _borrow.geometry(a)
    b = checked_tensor("b", b, _INT8, None, device)
    shape = b.shape
    if len(shape) != 2 or shape[0] != k:
        raise ArgumentError(f"b must have shape [{k}, N]; got {list(shape)}")
    n = shape[1]
    _borrow.check_channels("b", n)
    scale_a = _borrow.checked_scales("scale_a", scale_a, tokens, device)
    scale_b = _borrow.checked_scales("scale_b", scale_b, (n,), device)
    checked_float_type("out_dtype", out_dtype)
    if bias is not None:
        bias = checked_tensor("bias", bias, FLOATS, (n,), device)

    gpu = gpu_for(device)
    if gpu is None:
        layer = PlainWeight(Format("w8a8"), b.T, scale_b.float().flatten())
        return reference.linear(Activation(a, scale_a.float(), layer.format, out_dtype), layer, bias)
    codes = b if b.stride() == (1, k) else b.T.contiguous()
    plan = _borrow.rows_plan(gpu, "w8a8", n, k, _borrow.rows_storage(codes, k), out_dtype)
    return plan.multiply(arguments.weights(codes, scale_b), a, scale_a, bias)
