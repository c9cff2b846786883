"""The operations on tensors."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch.compiler import is_compiling

from kgen.activation import Activation
from kgen.common.checks import checked_float_type
from kgen.errors import ArgumentError
from kgen.kernels.epilogues import IDENTITY, gated
from kgen.ops import tracing
from kgen.ops.operators import wants_gradient
from kgen.runtime.binding import ExpertBinding, bound
from kgen.runtime.norm import check_next_weight
from kgen.weight import Weight


def linear(
    x: torch.Tensor | Activation,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool | None = None,
) -> torch.Tensor:
    """x Wᵀ + bias, for x of [..., K]. The result has x's float type unless `out` or `out_dtype` differs.

    On a GPU a kernel runs, or the error says why none can. On the CPU the PyTorch reference runs.
    With `batch_invariant`, a row's bits on a GPU depend on nothing but that row, the weight and the card's
    architecture. It is off by default, unless KGEN_BATCH_INVARIANT=1.
    """
    if out_dtype is not None:
        checked_float_type("out_dtype", out_dtype)
    plain = bias is None and not getattr(x, "requires_grad", False)  # spares the usual call a function call
    if is_compiling() or (not plain and wants_gradient(x, bias)):
        # The dispatcher would double a plain call's cost.
        return tracing.linear(x, w, bias, out, out_dtype, None, batch_invariant)
    return bound(w, IDENTITY, batch_invariant).linear(x, w, bias, out, out_dtype)


def gated_linear(
    x: torch.Tensor | Activation,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    activation: str = "silu",
    quantize_for: Weight | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool | None = None,
) -> Any:
    """activation(gate) * up, where gate and up are the two halves of `linear(x, w, bias)`, unrounded.

    `activation` is "silu", "gelu", "gelu_tanh" or "clamped_swiglu". Given `quantize_for`, the result is ready
    for that weight: an Activation, unless the weight takes floats. `out` receives the floats in either case.
    """
    epilogue = gated(activation)
    if out_dtype is not None:
        checked_float_type("out_dtype", out_dtype)
    if quantize_for is not None and isinstance(w, Weight):
        dtype = out_dtype or getattr(x if out is None else out, "dtype", torch.bfloat16)
        check_next_weight(quantize_for, epilogue.out_channels(w._n), dtype, w._device)
    if is_compiling() or wants_gradient(x, bias):
        y = tracing.linear(x, w, bias, out, out_dtype, activation, batch_invariant)
    else:
        y = bound(w, epilogue, batch_invariant).linear(x, w, bias, out, out_dtype)
    if quantize_for is None or not quantize_for._weights.activations.quantized:
        return y
    return quantize_activation(y, quantize_for)


def grouped_linear(
    x: torch.Tensor | Activation,
    w: Weight,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    rows: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool | None = None,
) -> torch.Tensor:
    """[M, N], in which rows `offsets[e]:offsets[e + 1]` are those of x times expert e's Wᵀ, plus `bias[e]`.

    `w` is [E, N, K], and `offsets` holds E + 1 int32 values. Given int32 `rows`, row i takes token `rows[i]`.
    The host reads neither, so a captured graph replays with new routing. Rows of no expert are not written.
    """
    if out_dtype is not None:
        checked_float_type("out_dtype", out_dtype)
    if isinstance(w, Weight) and not w._experts:
        raise ArgumentError(f"w must have shape [E, N, K]; got {list(w.shape)}: use kgen.linear")
    if is_compiling() or wants_gradient(x, bias):
        return tracing.grouped_linear(x, w, offsets, bias, rows, out, out_dtype, None, batch_invariant)
    binding = cast(ExpertBinding, bound(w, IDENTITY, batch_invariant))
    return binding.grouped_linear(x, w, offsets, bias, rows, out, out_dtype)


def quantize_activation(x: torch.Tensor, w: Weight) -> Activation:
    """x as w's scheme quantizes it, to be used by every layer that takes the same input."""
    if is_compiling():
        return tracing.quantize_activation(x, w)
    return bound(w).quantize_activation(x, w)
