"""A Weight on its card: checks a call's arguments, quantizes the tokens and runs the GEMM."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_matrix, checked_output, checked_tensor
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import MAX_M, Format, hadamard_size, scheme_of
from kgen.jit.driver import Gpu
from kgen.kernels.problem import Problem, float_name
from kgen.kernels.prologues import GatherSpec, QuantizeSpec, RotateSpec
from kgen.quant import reference
from kgen.runtime import arguments, gemm, prepare
from kgen.runtime.devices import gpu_for
from kgen.weight import Weight

_MOST_REPEATS = 64


class Prepare(NamedTuple):
    alone: Callable[[torch.Tensor], tuple[torch.Tensor, Any]]  # floats to operands, and any scales
    first: prepare.First


def bound(w: Weight) -> Binding:
    if not isinstance(w, Weight):
        raise ArgumentTypeError(f"w must be a kgen.Weight; got {type(w).__name__}")
    gpu = gpu_for(w._device)
    binding: Binding | None = w._bindings.get(gpu)
    return binding or w._bindings.setdefault(gpu, (ExpertBinding if w._experts else Binding)(w, gpu))


class Binding:
    """Holds what is the same from call to call. It must not refer to its Weight, which refers to it."""

    def __init__(self, w: Weight, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self.checked_for: Problem | None = None  # the problem of the last Kernel that accepted this weight
        self._format, self._n, self._k, self._device, self._tensors = (
            w._format,
            w._n,
            w._k,
            w._device,
            w._tensors,
        )
        self._experts = w._experts
        kind = scheme_of(w._format).activation
        self._quantizes = kind != "float"
        columns = w._tensors.get("columns")
        self.gemm_k = w._k if columns is None else len(columns)
        self._prepares = self._quantizes or columns is not None
        self._gemm_may_quantize = self._quantizes and "input_scale" not in w._tensors
        self._dtypes = FLOATS if self._quantizes else FLOATS[:2]
        self._packed_k = (w._k + 1) // 2 if kind == "codebook" else w._k
        self._plans: dict[tuple[torch.dtype, torch.dtype], gemm.Plan] = {}
        self._repeats: dict[Hashable, gemm.Repeat] = {}  # for kinds of call that have passed every check
        self._preparers: dict[torch.dtype, Prepare] = {}
        if gpu:
            tensors = w._tensors
            codebooks = tensors["codebooks"] if kind == "codebook" else [tensors.get("levels")]
            steps, groups = tensors.get("steps", 1.0), tensors.get("groups")
            self._weights = arguments.weights(
                tensors["codes"],
                tensors["scales"],
                tuple(codebooks),
                steps,
                groups=groups,
                by_expert=bool(w._experts),
            )

    def linear(
        self,
        x: torch.Tensor | Activation,
        w: Weight,
        bias: torch.Tensor | None,
        out: torch.Tensor | None,
        out_dtype: torch.dtype | None,
        pinned: Callable[[Gpu, bool], gemm.Gemm] | None = None,
    ) -> torch.Tensor:
        """Runs whichever GEMM suits x, or the one that `pinned` gives for x's kind."""
        if isinstance(x, Activation):
            self._check_activation(x, w)
            values, scales, dtype, width = x._values, x._scales, x._dtype, self._packed_k
        else:
            values, scales, width = checked_tensor("x", x, self._dtypes, None, self._device), None, self._k
            dtype = values.dtype
        if bias is not None:
            bias = checked_tensor("bias", bias, FLOATS, (self._n,), self._device)
        kind = values.shape, dtype, scales is None, out_dtype, pinned
        repeat = None if out is not None else self._repeats.get(kind)
        if repeat and values.is_contiguous() and not (address := values.data_ptr()) & 15:
            return repeat(values, address, scales, bias)

        if scales is None:
            self._checked_floats(values)
        if out is not None:
            checked_output(
                "out",
                out,
                FLOATS if out_dtype is None else [out_dtype],
                (*values.shape[:-1], self._n),
                self._device,
            )
            out_dtype = out.dtype
        elif out_dtype is None:
            out_dtype = dtype
        if self.gpu is None:
            y = reference.linear(values if scales is None else x, w._plain(), bias, out_dtype)
            return y if out is None else out.copy_(y)

        plan = self._plans.get((dtype, out_dtype)) or self._plan(self.gpu, dtype, out_dtype)
        m = values.numel() // width
        if m == 0:
            return plan.empty(values, out)
        floats = scales is None and self._gemm_may_quantize
        run = pinned(self.gpu, floats) if pinned else plan.gemm(m, floats)
        first = None
        if self._prepares and scales is None and not run.takes_floats:
            first = (self._preparers.get(dtype) or self._preparer(self.gpu, dtype)).first
        if out is None and not repeat and width * values.itemsize % 16 == 0:
            if len(self._repeats) >= _MOST_REPEATS:
                self._repeats.clear()
            self._repeats[kind] = run.repeated(self._weights, values, first)
        return run(self._weights, values, scales, bias, out, None, first)

    def quantize_activation(self, x: torch.Tensor, w: Weight) -> Activation:
        if not self._quantizes:
            raise ArgumentError(f"w must quantize its activations; got {self._format}, which takes floats")
        x = self._checked_floats(x)
        dtype = x.dtype
        if self.gpu is None:
            made = reference.quantize_activation(x, w._plain())
            values, scales = made.values, made.scales
        else:
            values, scales = (self._preparers.get(dtype) or self._preparer(self.gpu, dtype)).alone(x)
        return Activation._made(values, scales, self._format, dtype, w._input_key)

    def _plan(self, gpu: Gpu, dtype: torch.dtype, out_dtype: torch.dtype) -> gemm.Plan:
        names = float_name("x", dtype), float_name("out_dtype", out_dtype)
        problem = Problem(self._format, self._n, self.gemm_k, gpu.arch, *names, experts=self._experts)
        return self._plans.setdefault((dtype, out_dtype), gemm.plan(gpu, problem))

    def _preparer(self, gpu: Gpu, dtype: torch.dtype) -> Prepare:
        return self._preparers.setdefault(
            dtype, self._quantizer(gpu, dtype) if self._quantizes else self._gatherer(gpu)
        )

    def _gatherer(self, gpu: Gpu) -> Prepare:
        gather = prepare.gatherer(gpu, GatherSpec(gpu.arch, self._k))
        columns, width = self._tensors["columns"].data_ptr(), self.gemm_k
        return Prepare(lambda x: (gather(x, columns, width), None), gather.first(columns, width))

    def _quantizer(self, gpu: Gpu, dtype: torch.dtype) -> Prepare:
        problem = Problem(self._format, self._n, self._k, gpu.arch, float_name("x", dtype))
        if problem.preparation == "quantize":
            quantize, scale = (
                prepare.quantizer(gpu, QuantizeSpec.of(problem)),
                self._tensors.get("input_scale"),
            )
            address = 0 if scale is None else scale.data_ptr()
            return Prepare(partial(quantize, static_scale=address), quantize.first(address))
        spec = RotateSpec.of(problem)
        rotate, gain = prepare.rotator(gpu, spec), spec.hadamard**-0.5
        order, signs, edges = (
            self._tensors[name].data_ptr() for name in ("permutation", "signs", "boundaries")
        )
        rotation = order, signs, edges, reference.NORM_EPS, gain
        return Prepare(lambda x: rotate(x, *rotation), rotate.first(*rotation))

    def _checked_floats(self, x: object) -> torch.Tensor:
        values = checked_tensor("x", x, self._dtypes, device=self._device)
        if not (shape := values.shape) or shape[-1] != self._k:
            raise ArgumentError(f"x must have shape [..., {self._k}]; got {list(shape)}")
        if values.numel() > MAX_M * self._k:
            raise ArgumentError(f"x must have at most {MAX_M} tokens; got {values.numel() // self._k}")
        return values

    def _check_activation(self, x: Activation, w: Weight) -> None:
        values = x._values
        if values.device != self._device:
            raise ArgumentError(f"x must be on {self._device}, with w; got {values.device}")
        if x._input_key is not None and x._input_key == w._input_key:
            return
        foreign = x._format != self._format
        if foreign and _activation_kind(x._format) != _activation_kind(self._format):
            raise ArgumentError(f"x must be quantized for {self._format}; got an Activation for {x._format}")
        if values.shape[-1] != self._packed_k:
            raise ArgumentError(f"x.values must have shape [..., {self._packed_k}]; got {list(values.shape)}")
        if foreign or x._input_key is not None:
            check_rotation(x, w)


class ExpertBinding(Binding):
    def linear(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(f"w must have shape [N, K]; got {self._experts} experts: use kgen.grouped_linear")

    def grouped_linear(
        self,
        x: torch.Tensor | Activation,
        w: Weight,
        offsets: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor | None,
        out: torch.Tensor | None,
        out_dtype: torch.dtype | None,
        pinned: Callable[[Gpu, bool], gemm.Gemm] | None = None,
    ) -> torch.Tensor:
        if isinstance(x, Activation):
            self._check_activation(x, w)
            values, scales, dtype = x._values, x._scales, x._dtype
        else:
            values, scales = self._checked_floats(x), None
            dtype = values.dtype
        checked_matrix("x", values, [values.dtype], "tokens, K")
        offsets = checked_tensor("offsets", offsets, [torch.int32], (self._experts + 1,), self._device)
        if rows is not None:
            rows = checked_tensor("rows", rows, [torch.int32], None, self._device)
            if rows.dim() != 1:
                raise ArgumentError(f"rows must have shape [M]; got {list(rows.shape)}")
        m = len(values if rows is None else rows)
        if m and not len(values):
            raise ArgumentError("x must have a token for rows to name; got none")
        if bias is not None:
            bias = checked_tensor("bias", bias, FLOATS, (self._experts, self._n), self._device)
        if out is not None:
            checked_output(
                "out", out, FLOATS if out_dtype is None else [out_dtype], (m, self._n), self._device
            )
        out_dtype = out.dtype if out is not None else out_dtype or dtype
        if self.gpu is None or m == 0:
            y = values.new_zeros((m, self._n), dtype=out_dtype) if out is None else out.clone()
            if m:
                reference.grouped_linear(values if scales is None else x, w._plain, offsets, bias, rows, y)
            return y if out is None else out.copy_(y)

        plan = self._plans.get((dtype, out_dtype)) or self._plan(self.gpu, dtype, out_dtype)
        floats = scales is None and self._gemm_may_quantize
        run = pinned(self.gpu, floats) if pinned else plan.gemm(m, floats)
        first = None
        if self._prepares and scales is None and not run.takes_floats:
            preparer = self._preparers.get(dtype) or self._preparer(self.gpu, dtype)
            if rows is None:
                first = preparer.first
            else:  # a token that several experts take is quantized once
                values, scales = preparer.alone(values)
        if rows is not None:
            pick = prepare.picker(self.gpu, values.shape[1] * values.itemsize)
            values, scales = pick(values, scales, rows.contiguous())
        return run(self._weights, values, scales, bias, out, offsets.contiguous(), first)


def check_rotation(x: Activation, w: Weight) -> None:
    """In w4a4, codes of the right type and shape mean nothing under another rotation or codebook."""
    if not x._format.scheme == w._format.scheme == "w4a4":
        return
    if x._input_key is not None:
        if x._input_key != w._input_key:
            raise ArgumentError("x must be quantized with w's rotation and codebook; got another weight's")
    elif (size := x._format.block_size) and size != (expected := hadamard_size(w._format, w._k)):
        raise ArgumentError(f"x must be rotated in blocks of {expected}, as w is; got block_size={size}")


def _activation_kind(format: Format) -> tuple[object, ...]:
    return scheme_of(format).activation, format.options.get("activation_scale")
