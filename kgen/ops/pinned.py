"""What a Kernel does when it is called."""

from __future__ import annotations

from functools import cache
from typing import cast

import torch
from torch.compiler import is_compiling

from kgen.activation import Activation
from kgen.common.checks import described_tensor
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.kernels.epilogues import epilogue_of
from kgen.kernels.problem import Problem
from kgen.ops import tracing
from kgen.ops.operators import NoGradient, wants_gradient
from kgen.runtime.arguments import TORCH_TYPES
from kgen.runtime.binding import Binding, Choose, ExpertBinding, bound
from kgen.weight import Weight


class PinnedCall:
    """A product, held to one problem and to the specializations chosen for one M."""

    def __init__(self, problem: Problem, choose: Choose) -> None:
        self._problem, self._choose = problem, cache(choose)
        self._dtype, self._out_dtype = TORCH_TYPES[problem.dtype], TORCH_TYPES[problem.out_dtype]
        self._activation = problem.epilogue.stored_fields.get("activation")
        self._epilogue = epilogue_of(self._activation)
        self._traced = self._out_dtype, self._activation, problem.batch_invariant
        self._shape = [size for size in (problem.experts, problem.n, problem.k) if size]

    def linear(
        self, x: torch.Tensor | Activation, w: Weight, bias: torch.Tensor | None, out: torch.Tensor | None
    ) -> torch.Tensor:
        if getattr(x, "dtype", None) is not self._dtype:
            self._refuse(x)
        if is_compiling():
            self._check_weight(w)
            return tracing.linear(x, w, bias, out, *self._traced)
        binding = bound(w, self._epilogue)
        if binding.checked_for is not self._problem:
            self._check_binding(w, binding)
        y = binding.linear(x, w, bias, out, self._out_dtype, self._choose)
        if (bias is not None or getattr(x, "requires_grad", False)) and wants_gradient(x, bias):
            y = NoGradient.apply(y, x, bias)  # the operator would choose its own kernel
        return y

    def grouped_linear(
        self,
        x: torch.Tensor | Activation,
        w: Weight,
        offsets: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        if getattr(x, "dtype", None) is not self._dtype:
            self._refuse(x)
        if is_compiling():
            self._check_weight(w)
            return tracing.grouped_linear(x, w, offsets, bias, rows, out, *self._traced)
        binding = cast(ExpertBinding, bound(w, self._epilogue))
        if binding.checked_for is not self._problem:
            self._check_binding(w, binding)
        y = binding.grouped_linear(x, w, offsets, bias, rows, out, self._out_dtype, self._choose)
        return NoGradient.apply(y, x, bias) if wants_gradient(x, bias) else y

    def _refuse(self, x: object) -> None:
        if isinstance(x, Activation):
            raise ArgumentTypeError(f"x must come from {self._dtype}; got an Activation of {x._dtype}")
        described_tensor("x", x, [self._dtype])

    def _check_weight(self, w: Weight) -> None:
        problem = self._problem
        if not isinstance(w, Weight):
            raise ArgumentTypeError(f"w must be a kgen.Weight; got {type(w).__name__}")
        if w.format != problem.format:
            raise ArgumentError(f"w must have this kernel's format, {problem.format}; got {w.format}")
        if list(w.shape) != self._shape:
            raise ArgumentError(f"w must have shape {self._shape}; got {list(w.shape)}")

    def _check_binding(self, w: Weight, binding: Binding) -> None:
        problem = self._problem
        self._check_weight(w)
        if w._gemm_k != problem.k:
            raise ArgumentError(
                f"w's uneven groups are padded to K = {w._gemm_k}, which is not this kernel's: "
                "use kgen.linear"
            )
        if binding.gpu is None or binding.gpu.arch != problem.arch:
            found = f"{w.device} ({binding.gpu.arch})" if binding.gpu else w.device
            raise ArgumentError(f"w must be on a CUDA device of {problem.arch}; got {found}")
        binding.checked_for = problem
