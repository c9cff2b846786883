"""kgen as PyTorch operators, for torch.compile and autograd. Plain eager calls never come this way.

The choice of a kernel stays inside the operator, so one compiled graph serves every number of tokens.
"""

from __future__ import annotations

from typing import Any, cast

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_float_type, described_tensor, refuse_capture
from kgen.errors import ArgumentError, ArgumentTypeError, GradientError
from kgen.formats import weight_format
from kgen.runtime.binding import ExpertBinding, bound
from kgen.weight import Weight, operands
from kgen.weight.storage import await_all_streams

Tensor = torch.Tensor

_library = torch.library.Library("kgen", "DEF")
_PRODUCT = (
    "Tensor x, Tensor? x_scales, ScalarType dtype, Tensor[] storage, str description, Tensor? bias, "
    "ScalarType out_dtype"
)
_library.define(f"linear({_PRODUCT}) -> Tensor")
_library.define(f"grouped_linear({_PRODUCT}, Tensor offsets, Tensor? rows, Tensor? background) -> Tensor")
_library.define("quantize_activation(Tensor x, Tensor[] storage, str description) -> (Tensor, Tensor)")
_library.define("refuse_gradient(Tensor gradient) -> Tensor")


def linear(
    x: Tensor | Activation, w: Weight, bias: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    """Checks only what the operator could not be called with. It checks the rest when it runs."""
    out_dtype, arguments = _checked(x, w, bias, out, out_dtype)
    y = torch.ops.kgen.linear(*arguments, out_dtype)
    return y if out is None else described_tensor("out", out, [out_dtype], y.shape, y.device).copy_(y)


def grouped_linear(
    x: Tensor | Activation,
    w: Weight,
    offsets: Tensor,
    bias: Tensor | None,
    rows: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    out_dtype, arguments = _checked(x, w, bias, out, out_dtype)
    offsets = described_tensor("offsets", offsets, [torch.int32])
    if rows is not None:
        rows = described_tensor("rows", rows, [torch.int32])
    y = torch.ops.kgen.grouped_linear(*arguments, out_dtype, offsets, rows, out)
    return y if out is None else out.copy_(y)


def _checked(
    x: Tensor | Activation, w: Weight, bias: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[torch.dtype, tuple[Any, ...]]:
    """The output's type, and the arguments that both products start with."""
    weight = _operands_of(w)
    if isinstance(x, Activation):
        w._weights.activations.check_input(x._format, x._input_key, w._input_key, w._k)
        values, scales, dtype = x._values, x._scales, x._dtype
    else:
        values, scales, dtype = described_tensor("x", x, FLOATS), None, x.dtype
    if bias is not None:
        bias = described_tensor("bias", bias, FLOATS)
    if out is not None:
        out_dtype = described_tensor("out", out, FLOATS if out_dtype is None else [out_dtype]).dtype
    out_dtype = dtype if out_dtype is None else checked_float_type("out_dtype", out_dtype)
    return out_dtype, (values, scales, dtype, weight.storage, weight.description, bias)


def quantize_activation(x: Tensor, w: Weight) -> Activation:
    weight, x = _operands_of(w), described_tensor("x", x, FLOATS).detach()
    values, scales = torch.ops.kgen.quantize_activation(x, weight.storage, weight.description)
    return Activation._made(values, scales, w._format, x.dtype, w._input_key)


def _operands_of(w: Weight) -> operands.Operands:
    if not isinstance(w, Weight):
        raise ArgumentTypeError(f"w must be a kgen.Weight; got {type(w).__name__}")
    return w._operands


def _weight(storage: list[Tensor], description: str) -> Weight:
    if w := operands.living_in(description, storage):
        return cast(Weight, w)
    # Something copied the storage, as a reloaded export does. Adopting it waits for that copy to finish.
    refuse_capture("multiplying by a copy of a Weight's tensors", storage[0].device)
    format, _, k, names = operands.described(description)
    await_all_streams(storage[0].device)
    return Weight._adopting(format, k, {name: t.detach().contiguous() for name, t in zip(names, storage)})


def _linear(
    x: Tensor,
    x_scales: Tensor | None,
    dtype: torch.dtype,
    storage: list[Tensor],
    description: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    w = _weight(storage, description)
    tokens = x if x_scales is None else Activation(x, x_scales, w._format, dtype)
    return bound(w).linear(tokens, w, bias, None, out_dtype)


def _linear_shape(x: Tensor, *others: Any) -> Tensor:
    *_, description, _, out_dtype = others
    return x.new_empty((*x.shape[:-1], operands.described(description).n), dtype=out_dtype)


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
) -> Tensor:
    """Rows of no expert come from `background`, if there is one."""
    w = _weight(storage, description)
    tokens = x if x_scales is None else Activation(x, x_scales, w._format, dtype)
    out = None if background is None else background.detach().clone(memory_format=torch.contiguous_format)
    return cast(ExpertBinding, bound(w)).grouped_linear(tokens, w, offsets, bias, rows, out, out_dtype)


def _grouped_shape(x: Tensor, *others: Any) -> Tensor:
    *_, description, _, out_dtype, _, rows, _ = others
    m = (x if rows is None else rows).shape[0]
    return x.new_empty((m, operands.described(description).n), dtype=out_dtype)


def _quantize(x: Tensor, storage: list[Tensor], description: str) -> tuple[Tensor, Tensor]:
    w = _weight(storage, description)
    made = bound(w).quantize_activation(x, w)
    return made.values.contiguous(), made.scales.contiguous()


def _quantize_shape(x: Tensor, storage: list[Tensor], description: str) -> tuple[Tensor, Tensor]:
    format, _, k, _ = operands.described(description)
    activations, tokens = weight_format(format).activations, x.shape[:-1]
    if not activations.quantized:
        raise ArgumentError(f"w must quantize its activations; got {format}, which takes floats")
    values = x.new_empty((*tokens, activations.width(k)), dtype=getattr(torch, activations.value_dtype))
    blocks = [activations.scale_columns(k)] if activations.group_k else []
    return values, x.new_empty((*tokens, *blocks), dtype=torch.float32)


def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise GradientError(
        "kgen's layers are for inference and have no gradient: run the model under torch.no_grad() or "
        "torch.inference_mode(), or detach the layer's output"
    )


class NoGradient(torch.autograd.Function):
    """Makes a result that was computed outside autograd refuse a gradient, as the operator's does."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *inputs: object) -> Tensor:
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _refuse_gradient(gradients[0])


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs = [(t.shape, t.dtype) if getattr(t, "requires_grad", False) else None for t in inputs]
    ctx.storage_count = len(inputs[3])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    # torch.compile traces this even if nobody asks for a gradient, so the error waits inside an operator.
    refused = torch.ops.kgen.refuse_gradient(gradient)
    gradients = [like and refused.to(like[1]).expand(like[0]) for like in ctx.inputs]
    gradients[3] = [None] * ctx.storage_count
    return tuple(gradients)


for _name, _run, _shape in (
    ("linear", _linear, _linear_shape),
    ("grouped_linear", _grouped_linear, _grouped_shape),
    ("quantize_activation", _quantize, _quantize_shape),
    ("refuse_gradient", _refuse_gradient, lambda gradient: gradient.new_empty(())),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kgen::{_name}", _shape, lib=_library)
for _name in ("linear", "grouped_linear"):
    torch.library.register_autograd(f"kgen::{_name}", _backward, setup_context=_note_inputs, lib=_library)
