"""The operations on tensors."""

from __future__ import annotations

from functools import cache
from typing import cast

import torch
from torch.compiler import is_compiling

from kgen.activation import Activation
from kgen.common.checks import checked_float_type, described_tensor
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.kernels.problem import Problem
from kgen.ops import tracing
from kgen.runtime.arguments import TORCH_TYPES
from kgen.runtime.binding import Binding, Choose, ExpertBinding, bound
from kgen.weight import Weight


def linear(
    x: torch.Tensor | Activation,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x Wᵀ + bias, for x of [..., K]. The result has x's float type unless `out` or `out_dtype` differs.

    On a GPU a kernel runs, or the error says why none can. On the CPU the PyTorch reference runs.
    """
    if out_dtype is not None:
        checked_float_type("out_dtype", out_dtype)
    plain = bias is None and not getattr(x, "requires_grad", False)  # spares the usual call a function call
    if is_compiling() or (not plain and _wants_gradient(x, bias)):
        return tracing.linear(x, w, bias, out, out_dtype)  # the dispatcher would double a plain call's cost
    return bound(w).linear(x, w, bias, out, out_dtype)


def grouped_linear(
    x: torch.Tensor | Activation,
    w: Weight,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    rows: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """[M, N], in which rows `offsets[e]:offsets[e + 1]` are those of x times expert e's Wᵀ, plus `bias[e]`.

    `w` is [E, N, K], and `offsets` holds E + 1 int32 values. Given int32 `rows`, row i takes token `rows[i]`.
    The host reads neither, so a captured graph replays with new routing. Rows of no expert are not written.
    """
    if out_dtype is not None:
        checked_float_type("out_dtype", out_dtype)
    if isinstance(w, Weight) and not w._experts:
        raise ArgumentError(f"w must have shape [E, N, K]; got {list(w.shape)}: use kgen.linear")
    if is_compiling() or _wants_gradient(x, bias):
        return tracing.grouped_linear(x, w, offsets, bias, rows, out, out_dtype)
    return cast(ExpertBinding, bound(w)).grouped_linear(x, w, offsets, bias, rows, out, out_dtype)


def _wants_gradient(x: object, bias: object) -> bool:
    wanted = getattr(x, "requires_grad", False) or (
        bias is not None and getattr(bias, "requires_grad", False)
    )
    return wanted and torch.is_grad_enabled()


def quantize_activation(x: torch.Tensor, w: Weight) -> Activation:
    """x as w's scheme quantizes it, to be used by every layer that takes the same input."""
    if is_compiling():
        return tracing.quantize_activation(x, w)
    return bound(w).quantize_activation(x, w)


class PinnedCall:
    """A Kernel's call: `linear`, held to one problem and to the specializations chosen for one M."""

    def __init__(self, problem: Problem, choose: Choose) -> None:
        self._problem = problem
        self._dtype, self._out_dtype = TORCH_TYPES[problem.dtype], TORCH_TYPES[problem.out_dtype]
        self._choose = cache(choose)

    def run(
        self, x: torch.Tensor | Activation, w: Weight, bias: torch.Tensor | None, out: torch.Tensor | None
    ) -> torch.Tensor:
        if getattr(x, "dtype", None) is not self._dtype:
            if isinstance(x, Activation):
                raise ArgumentTypeError(f"x must come from {self._dtype}; got an Activation of {x._dtype}")
            described_tensor("x", x, [self._dtype])
        if is_compiling():
            self._check_weight(w)
            return tracing.linear(x, w, bias, out, self._out_dtype)
        binding = bound(w)
        if binding.checked_for is not self._problem:
            self._check_weight(w)
            self._check_binding(w, binding)
        y = binding.linear(x, w, bias, out, self._out_dtype, self._choose)
        if (bias is not None or getattr(x, "requires_grad", False)) and _wants_gradient(x, bias):
            y = tracing.NoGradient.apply(y, x, bias)  # the operator would choose its own kernel
        return y

    def _check_weight(self, w: Weight) -> None:
        problem = self._problem
        if not isinstance(w, Weight):
            raise ArgumentTypeError(f"w must be a kgen.Weight; got {type(w).__name__}")
        if w.format != problem.format:
            raise ArgumentError(f"w must have this kernel's format, {problem.format}; got {w.format}")
        if tuple(w.shape) != (problem.n, problem.k):
            raise ArgumentError(f"w must have shape [{problem.n}, {problem.k}]; got {list(w.shape)}")

    def _check_binding(self, w: Weight, binding: Binding) -> None:
        problem = self._problem
        if binding.gemm_k != problem.k:
            raise ArgumentError(
                f"w's uneven groups are padded to K = {binding.gemm_k}, which is not this kernel's: "
                "use kgen.linear"
            )
        if binding.gpu is None or binding.gpu.arch != problem.arch:
            found = f"{w.device} ({binding.gpu.arch})" if binding.gpu else w.device
            raise ArgumentError(f"w must be on a CUDA device of {problem.arch}; got {found}")
        binding.checked_for = problem
