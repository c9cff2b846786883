"""Defines PyTorch operators that refuse a gradient, and passes Weights through them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, described_tensor, refuse_capture
from kgen.common.environment import wants_invariance
from kgen.errors import ArgumentTypeError, GradientError
from kgen.weight import Weight, operands
from kgen.weight.storage import await_all_streams

Tensor = torch.Tensor

TOKENS = "Tensor x, Tensor? x_scales, ScalarType dtype"
# Last and optional, so that graphs exported without it still load. None is settled when the graph runs.
MODE = "bool? batch_invariant=None"

_library = torch.library.Library("kgen", "DEF")


def define(schema: str, run: Callable[..., Any], shape: Callable[..., Any], refusing: bool = True) -> None:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kgen::{name}", partial(_traced, shape), lib=_library)
    if refusing:
        torch.library.register_autograd(f"kgen::{name}", _backward, setup_context=_note_inputs, lib=_library)


def _traced(shape: Callable[..., Any], *args: Any) -> Any:
    """Under Inductor's PDL a kernel waits only for what the last one wrote, but several of kgen's overlap."""
    from torch._inductor.config import triton

    if getattr(triton, "enable_pdl", False):  # which torch 2.8 lacks
        logging.getLogger("kgen").warning("kgen: turning off triton.enable_pdl, which could read stale data")
        triton.enable_pdl = False
    return shape(*args)


def wants_gradient(*tensors: object) -> bool:
    for each in tensors:  # any() would take half a microsecond longer
        if each is not None and getattr(each, "requires_grad", False):
            return torch.is_grad_enabled()
    return False


def weight_arguments(w: Weight) -> tuple[list[Tensor], str]:
    if not isinstance(w, Weight):
        raise ArgumentTypeError(f"w must be a kgen.Weight; got {type(w).__name__}")
    return w._operands.storage, w._operands.description


def weight_from(storage: list[Tensor], description: str) -> Weight:
    if w := operands.living_in(description, storage):
        return cast(Weight, w)
    # Something copied the storage, as a reloaded export does. Adopting it waits for that copy to finish.
    refuse_capture("multiplying by a copy of a Weight's tensors", storage[0].device)
    format, _, k, names = operands.described(description)
    await_all_streams(storage[0].device)
    return Weight._adopting(format, k, {name: t.detach().contiguous() for name, t in zip(names, storage)})


def token_arguments(x: Tensor | Activation, w: Weight) -> tuple[Tensor, Tensor | None, torch.dtype]:
    if isinstance(x, Activation):
        w._weights.activations.check_input(x._format, x._input_key, w._input_key, w._k)
        return x._values, x._scales, x._dtype
    return described_tensor("x", x, FLOATS), None, x.dtype


def mode_arguments(batch_invariant: bool | None) -> tuple[bool, ...]:
    return () if batch_invariant is None else (wants_invariance(batch_invariant),)


def tokens_from(x: Tensor, scales: Tensor | None, dtype: torch.dtype, w: Weight) -> Tensor | Activation:
    return x if scales is None else Activation(x, scales, w._format, dtype)


def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise GradientError(
        "kgen's layers are for inference and have no gradient: run the model under torch.no_grad() or "
        "torch.inference_mode(), or detach the layer's output"
    )


class NoGradient(torch.autograd.Function):
    """Makes a result that was computed outside autograd refuse a gradient, as an operator's does."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *inputs: object) -> Tensor:
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _refuse_gradient(gradients[0])


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(t.shape, t.dtype) if getattr(t, "requires_grad", False) else None for t in inputs]
    ctx.lists = {at: len(each) for at, each in enumerate(inputs) if isinstance(each, list)}


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
    # torch.compile traces this even if nobody asks for a gradient, so the error waits inside an operator.
    refused = torch.ops.kgen.refuse_gradient(gradients[0])
    inputs = ctx.inputs[: len(ctx.needs_input_grad)]  # the dispatcher drops last arguments at their defaults
    given = [like and refused.to(like[1]).expand(like[0]) for like in inputs]
    return tuple([None] * ctx.lists[at] if at in ctx.lists else each for at, each in enumerate(given))


define("refuse_gradient(Tensor gradient) -> Tensor", _refuse_gradient, lambda each: each.new_empty(()), False)
