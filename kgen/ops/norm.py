"""rms_norm, and its operators."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch.compiler import is_compiling

from kgen.activation import Activation
from kgen.common.checks import FLOATS, described_tensor
from kgen.errors import ArgumentError
from kgen.ops.operators import define, wants_gradient, weight_arguments, weight_from
from kgen.ops.tracing import quantized_outputs, quantized_shape
from kgen.runtime import norm
from kgen.weight import Weight

Tensor = torch.Tensor


def rms_norm(
    x: Tensor, gain: Tensor, eps: float, *, residual: Tensor | None = None, quantize_for: Weight | None = None
) -> Any:
    """x / sqrt(mean(x²) + eps) * gain, over the last dimension. `gain` may have any float type.

    Given a residual, it normalizes x + residual, and returns `(y, x + residual)`.
    Given `quantize_for`, y is ready for that weight: an Activation, unless the weight takes floats.
    """
    traced = is_compiling() or wants_gradient(x, gain, residual)
    y, total = (_traced if traced else norm.rms_norm)(x, gain, eps, residual, quantize_for)
    return y if residual is None else (y, total)


def _traced(
    x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, w: Weight | None
) -> tuple[Tensor | Activation, Tensor | None]:
    x, gain = described_tensor("x", x, FLOATS), described_tensor("gain", gain, FLOATS)
    if not x.dim():
        raise ArgumentError("x must have shape [..., K]; got []")
    if residual is not None:
        residual = described_tensor("residual", residual, [x.dtype])
    arguments = x, gain, norm.checked_eps(eps), residual
    if w is not None:
        norm.check_next_weight(w, x.shape[-1], x.dtype, x.device)
    if w is None or not w._weights.activations.quantized:
        y, total = torch.ops.kgen.rms_norm(*arguments)
        return y, total
    total, values, scales = torch.ops.kgen.rms_norm_quantized(*arguments, *weight_arguments(w))
    return Activation._made(values.detach(), scales.detach(), w._format, x.dtype, w._input_key), total


def _dense(x: Tensor, total: Tensor | None) -> Tensor:
    """An operator cannot return None, so an empty tensor stands for no sum."""
    return x.new_empty(0) if total is None else total.contiguous()


def _floats(x: Tensor, gain: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    y, total = norm.rms_norm(x, gain, eps, residual, None)
    return cast(Tensor, y).contiguous(), _dense(x, total)


def _floats_shape(x: Tensor, gain: Tensor, eps: float, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0 if residual is None else x.shape)


def _quantized(
    x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, *weight: Any
) -> tuple[Tensor, ...]:
    y, total = norm.rms_norm(x, gain, eps, residual, weight_from(*weight))
    return _dense(x, total), *quantized_outputs(cast(Activation, y))


def _quantized_shape(
    x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, *weight: Any
) -> tuple[Tensor, ...]:
    return x.new_empty(0 if residual is None else x.shape), *quantized_shape(x, *weight)


_NORM = "Tensor x, Tensor gain, float eps, Tensor? residual"
define(f"rms_norm({_NORM}) -> (Tensor, Tensor)", _floats, _floats_shape)
define(
    f"rms_norm_quantized({_NORM}, Tensor[] storage, str description) -> (Tensor, Tensor, Tensor)",
    _quantized,
    _quantized_shape,
)
