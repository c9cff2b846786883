"""The products as PyTorch operators, for torch.compile and autograd. Plain eager calls never come this way.

The choice of a kernel stays inside the operator, so one compiled graph serves every number of tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_float_type, described_tensor
from kgen.errors import ArgumentError
from kgen.formats import weight_format
from kgen.kernels.epilogues import IDENTITY, Epilogue, gated
from kgen.ops.operators import (
    MODE,
    TOKENS,
    define,
    mode_arguments,
    token_arguments,
    tokens_from,
    weight_arguments,
    weight_from,
)
from kgen.runtime.binding import ExpertBinding, bound
from kgen.runtime.prologue import new_block_scales
from kgen.weight import Weight, operands

Tensor = torch.Tensor


def linear(
    x: Tensor | Activation,
    w: Weight,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: str | None,
    batch_invariant: bool | None,
) -> Tensor:
    """Checks only what the operator could not be called with. It checks the rest when it runs."""
    out_dtype, arguments = _checked(x, w, bias, out, out_dtype)
    mode = mode_arguments(batch_invariant)
    if activation is None:
        y = torch.ops.kgen.linear(*arguments, *mode)
    else:
        y = torch.ops.kgen.gated_linear(*arguments, activation, *mode)
    return y if out is None else described_tensor("out", out, [out_dtype], y.shape, y.device).copy_(y)


def grouped_linear(
    x: Tensor | Activation,
    w: Weight,
    offsets: Tensor,
    bias: Tensor | None,
    rows: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: str | None,
    batch_invariant: bool | None,
) -> Tensor:
    _, arguments = _checked(x, w, bias, out, out_dtype)
    offsets = described_tensor("offsets", offsets, [torch.int32])
    if rows is not None:
        rows = described_tensor("rows", rows, [torch.int32])
    mode = mode_arguments(batch_invariant)
    if activation is None:
        y = torch.ops.kgen.grouped_linear(*arguments, offsets, rows, out, *mode)
    else:
        y = torch.ops.kgen.gated_grouped_linear(*arguments, offsets, rows, out, activation, *mode)
    return y if out is None else out.copy_(y)


def _checked(
    x: Tensor | Activation, w: Weight, bias: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[torch.dtype, tuple[Any, ...]]:
    """The output's type, and the arguments that every product starts with."""
    weight, tokens = weight_arguments(w), token_arguments(x, w)
    if bias is not None:
        bias = described_tensor("bias", bias, FLOATS)
    if out is not None:
        out_dtype = described_tensor("out", out, FLOATS if out_dtype is None else [out_dtype]).dtype
    out_dtype = x.dtype if out_dtype is None else checked_float_type("out_dtype", out_dtype)
    return out_dtype, (*tokens, *weight, bias, out_dtype)


def quantize_activation(x: Tensor, w: Weight) -> Activation:
    weight, x = weight_arguments(w), described_tensor("x", x, FLOATS).detach()
    values, scales = torch.ops.kgen.quantize_activation(x, *weight)
    return Activation._made(values, scales, w._format, x.dtype, w._input_key)


def _epilogue_and_mode(options: Sequence[Any]) -> tuple[Epilogue, bool | None]:
    """From an operator's last arguments: a gated one's activation, and then the mode if it was given."""
    if not options:
        return IDENTITY, None
    if type(options[0]) is not str:
        return IDENTITY, options[0]
    return gated(options[0]), options[1] if options[1:] else None


def _linear(
    x: Tensor,
    x_scales: Tensor | None,
    dtype: torch.dtype,
    storage: list[Tensor],
    description: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    *options: Any,
) -> Tensor:
    w = weight_from(storage, description)
    binding = bound(w, *_epilogue_and_mode(options))
    return binding.linear(tokens_from(x, x_scales, dtype, w), w, bias, None, out_dtype)


def _out_n(description: str, options: Sequence[Any]) -> int:
    return _epilogue_and_mode(options)[0].out_channels(operands.described(description).n)


def _linear_shape(x: Tensor, *others: Any) -> Tensor:
    _, _, _, description, _, out_dtype, *options = others
    return x.new_empty((*x.shape[:-1], _out_n(description, options)), dtype=out_dtype)


def _grouped_linear(
    x: Tensor,
    x_scales: Tensor | None,
    dtype: torch.dtype,
    storage: list[Tensor],
    description: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    offsets: Tensor,
    rows: Tensor | None,
    background: Tensor | None,
    *options: Any,
) -> Tensor:
    """Rows of no expert come from `background`, if there is one."""
    w = weight_from(storage, description)
    binding = cast(ExpertBinding, bound(w, *_epilogue_and_mode(options)))
    out = None if background is None else background.detach().clone(memory_format=torch.contiguous_format)
    return binding.grouped_linear(tokens_from(x, x_scales, dtype, w), w, offsets, bias, rows, out, out_dtype)


def _grouped_shape(x: Tensor, *others: Any) -> Tensor:
    _, _, _, description, _, out_dtype, _, rows, _, *options = others
    m = (x if rows is None else rows).shape[0]
    return x.new_empty((m, _out_n(description, options)), dtype=out_dtype)


def _quantize(x: Tensor, storage: list[Tensor], description: str) -> tuple[Tensor, Tensor]:
    w = weight_from(storage, description)
    return quantized_outputs(bound(w).quantize_activation(x, w))


def quantized_outputs(made: Activation) -> tuple[Tensor, Tensor]:
    """With the strides that `quantized_shape` promises. A kernel's scales have them already."""
    values, scales = made.values.contiguous(), made.scales
    if scales.dim() == values.dim() and scales.stride(-1) == 1:
        scales = new_block_scales(values, scales.shape[-1]).copy_(scales)
    return values, scales


def quantized_shape(x: Tensor, storage: list[Tensor], description: str) -> tuple[Tensor, Tensor]:
    format, _, k, _ = operands.described(description)
    activations, tokens = weight_format(format).activations, x.shape[:-1]
    if not activations.quantized:
        raise ArgumentError(f"w must quantize its activations; got {format}, which takes floats")
    values = x.new_empty((*tokens, activations.width(k)), dtype=getattr(torch, activations.value_dtype))
    if activations.group_k:
        return values, new_block_scales(x, activations.scale_columns(k))
    return values, x.new_empty(tokens, dtype=torch.float32)


_WEIGHT = "Tensor[] storage, str description"
_DENSE = f"{TOKENS}, {_WEIGHT}, Tensor? bias, ScalarType out_dtype"
_GROUPED = f"{_DENSE}, Tensor offsets, Tensor? rows, Tensor? background"
define(f"linear({_DENSE}, {MODE}) -> Tensor", _linear, _linear_shape)
define(f"gated_linear({_DENSE}, str activation, {MODE}) -> Tensor", _linear, _linear_shape)
define(f"grouped_linear({_GROUPED}, {MODE}) -> Tensor", _grouped_linear, _grouped_shape)
define(f"gated_grouped_linear({_GROUPED}, str activation, {MODE}) -> Tensor", _grouped_linear, _grouped_shape)
define(f"quantize_activation(Tensor x, {_WEIGHT}) -> (Tensor, Tensor)", _quantize, quantized_shape, False)
