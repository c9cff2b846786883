"""A Weight on its card: checks a call's arguments, and finds the steps that run it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple, NoReturn

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_matrix, checked_output, checked_tensor
from kgen.common.environment import wants_invariance
from kgen.common.sizes import MAX_M, float_name
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import weight_format
from kgen.jit.driver import Gpu
from kgen.kernels.epilogues import IDENTITY, Epilogue
from kgen.kernels.mainloops import Spec
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import prologues_of
from kgen.kernels.steps import Input, norm_for
from kgen.quant import reference
from kgen.runtime import arguments, call
from kgen.runtime.devices import CARDS
from kgen.runtime.prologue import LonePrologue, lone
from kgen.select.dispatch import has_kernels
from kgen.weight import Weight

_MOST_RUNS = 256
_INT32 = (torch.int32,)

Tensor = torch.Tensor
Choose = Callable[[Gpu, bool], Spec]  # the GEMM for a card, given whether it may quantize its own tokens


class Rows(NamedTuple):
    """How a stack's rows come from its tokens, where they are not the tokens themselves."""

    m: int
    routing: str = "offsets"
    picked: bool = True  # as in Input
    sorted: bool = False


def bound(w: Weight, epilogue: Epilogue = IDENTITY, batch_invariant: bool | None = None) -> Binding:
    """For None, the environment is read when the binding is made, so that no warm call reads it."""
    if not isinstance(w, Weight):
        raise ArgumentTypeError(f"w must be a kgen.Weight; got {type(w).__name__}")
    card = CARDS[w._device]
    gpu = None if card is None else card.current()
    if batch_invariant is None:
        key: Hashable = gpu if epilogue is IDENTITY else (gpu, epilogue)
    else:
        key = gpu, epilogue, wants_invariance(batch_invariant)
    binding: Binding | None = w._bindings.get(key)
    if binding is None:
        kind = ExpertBinding if w._experts else Binding
        binding = w._bindings[key] = kind(w, gpu, epilogue, wants_invariance(batch_invariant))
    return binding


class Binding:
    """Holds what is the same from call to call. It must not refer to its Weight, which refers to it."""

    def __init__(self, w: Weight, gpu: Gpu | None, epilogue: Epilogue, batch_invariant: bool) -> None:
        self.gpu, self._epilogue, self._out_n = gpu, epilogue, epilogue.out_channels(w._n)
        self._batch_invariant = batch_invariant
        self.checked_for: Problem | None = None  # that of the last Kernel that accepted this weight
        self._weights, self._device = w._weights, w._device
        self._n, self._k, self._gemm_k, self._experts = w._n, w._k, w._gemm_k, w._experts
        tensors, activations = w._tensors, w._weights.activations
        self._gathered_from = w._k if "columns" in tensors else 0
        self._gemm_may_quantize = not activations.is_static(tensors)
        self._dtypes = tuple(arguments.TORCH_TYPES[name] for name in activations.float_types)
        self._runs: dict[Hashable, call.Run] = {}  # for kinds of call whose shapes have passed every check
        self._quantizers: dict[torch.dtype, LonePrologue] = {}
        self._norms: dict[torch.dtype, LonePrologue | None] = {}
        if gpu:
            given = w._weights.arguments(tensors) | activations.arguments(tensors, w._k)
            given |= {"columns": tensors.get("columns", 0), "by_expert": bool(w._experts)}
            self._arguments = arguments.weights(tensors["codes"], **given).held()
            call.keeps_runs(self)

    def forget_runs(self) -> None:
        self._runs.clear()

    def linear(
        self,
        x: Tensor | Activation,
        w: Weight,
        bias: Tensor | None,
        out: Tensor | None,
        out_dtype: torch.dtype | None,
        choose: Choose | None = None,
    ) -> Tensor:
        """Runs whichever GEMM suits x, or the one that `choose` gives."""
        if bias is not None:
            bias = checked_tensor("bias", bias, FLOATS, (self._n,), self._device)
        if type(x) is Tensor and out is None:
            try:  # a known kind of call has only its memory left to check
                plain = x.device == self._device and x.data_ptr() and not x.is_neg()
                run = self._runs.get((x.shape, x.dtype, True, out_dtype, choose, None)) if plain else None
            except RuntimeError:  # it has no shape or no storage
                run = None
            if run:
                return run(self._arguments, x, None, bias, None)
        if isinstance(x, Activation):
            self._check_activation(x, w)
            values, scales, dtype = x._values, x._scales, x._dtype
        else:
            values, scales = checked_tensor("x", x, self._dtypes, None, self._device), None
            dtype = values.dtype
        shape = values.shape
        if out is not None:
            out_dtype = self._checked_out(out, out_dtype, (*shape[:-1], self._out_n))
        kind = shape, dtype, scales is None, out_dtype, choose, None
        if (run := self._runs.get(kind)) is None:
            if scales is None:
                self._check_floats(values)
            if self.gpu is None:
                y = reference.linear(
                    values if scales is None else x, w._plain(), bias, out_dtype, self._epilogue
                )
                return y if out is None else out.copy_(y)
            run = self._new_run(self.gpu, values.dtype, *kind)
        return run(self._arguments, values, scales, bias, out)

    def quantize_activation(self, x: Tensor, w: Weight) -> Activation:
        if not self._weights.activations.quantized:
            raise ArgumentError(f"w must quantize its activations; got {w._format}, which takes floats")
        x = checked_tensor("x", x, self._dtypes, None, self._device)
        self._check_floats(x)
        if self.gpu is None:
            made = reference.quantize_activation(x, w._plain())
            values, scales = made.values, made.scales
        else:
            quantize = self._quantizers.get(x.dtype) or self._new_quantizer(self.gpu, x.dtype)
            values, scales = quantize(x, self._arguments.named)
        return Activation._made(values, scales, w._format, x.dtype, w._input_key)

    def norm_quantizer(self, gpu: Gpu, dtype: torch.dtype) -> tuple[LonePrologue | None, Mapping[str, Any]]:
        """The kernel that normalizes floats and quantizes them, if one can do both, and its arguments."""
        if dtype not in self._norms:
            problem = Problem(self._weights, 1, self._k, gpu.arch, float_name("x", dtype))
            spec = norm_for(problem)
            self._norms[dtype] = spec and lone(gpu, spec, problem)
        return self._norms[dtype], self._arguments.named

    def _problem(self, gpu: Gpu, dtype: torch.dtype, out_dtype: torch.dtype | None, routing: str) -> Problem:
        x_type, out_type = float_name("x", dtype), float_name("out_dtype", out_dtype or dtype)
        use = self._experts, routing, self._epilogue, self._batch_invariant
        return Problem(self._weights, self._n, self._gemm_k, gpu.arch, x_type, out_type, *use)

    def _new_run(
        self,
        gpu: Gpu,
        value_dtype: torch.dtype,
        shape: torch.Size,
        dtype: torch.dtype,
        floats: bool,
        out_dtype: torch.dtype | None,
        choose: Choose | None,
        rows: Rows | None,
    ) -> call.Run:
        count, routing, *order = rows or Rows(0, picked=False)
        problem = self._problem(gpu, dtype, out_dtype, routing)
        if m := count or prod(shape[:-1]):
            may_quantize = floats and self._gemm_may_quantize
            spec = choose(gpu, may_quantize) if choose else call.chosen(gpu, problem, m, may_quantize)
            steps = call.loaded(gpu, spec, Input(floats, self._gathered_from, *order))
            run = steps.for_shape(shape, value_dtype, count)
        else:
            run = call.empty_run(problem, (*shape[:-1], self._out_n))
        if len(self._runs) >= _MOST_RUNS:
            self._runs.clear()
        return self._runs.setdefault((shape, dtype, floats, out_dtype, choose, rows), run)

    def _new_quantizer(self, gpu: Gpu, dtype: torch.dtype) -> LonePrologue:
        problem = Problem(self._weights, 1, self._k, gpu.arch, float_name("x", dtype))
        return self._quantizers.setdefault(dtype, lone(gpu, prologues_of(problem)[0], problem))

    def _checked_out(self, out: Tensor, dtype: torch.dtype | None, shape: tuple[int, ...]) -> torch.dtype:
        return checked_output("out", out, FLOATS if dtype is None else (dtype,), shape, self._device).dtype

    def _check_floats(self, x: Tensor) -> None:
        if not (shape := x.shape) or shape[-1] != self._k:
            raise ArgumentError(f"x must have shape [..., {self._k}]; got {list(shape)}")
        if x.numel() > MAX_M * self._k:
            raise ArgumentError(f"x must have at most {MAX_M} tokens; got {x.numel() // self._k}")

    def _check_activation(self, x: Activation, w: Weight) -> None:
        values, own = x._values, self._weights.activations
        if values.device != self._device:
            raise ArgumentError(f"x must be on {self._device}, with w; got {values.device}")
        if x._input_key is not None and x._input_key == w._input_key:
            return
        foreign = x._format != w._format
        given = weight_format(x._format).activations if foreign else own
        if type(given) is not type(own) or given.group_k != own.group_k:
            raise ArgumentError(f"x must be quantized for {w._format}; got an Activation for {x._format}")
        if values.shape[-1] != own.width(self._k):
            raise ArgumentError(
                f"x.values must have shape [..., {own.width(self._k)}]; got {list(values.shape)}"
            )
        if foreign or x._input_key is not None:
            own.check_input(x._format, x._input_key, w._input_key, self._k)


class ExpertBinding(Binding):
    def __init__(self, w: Weight, gpu: Gpu | None, epilogue: Epilogue, batch_invariant: bool) -> None:
        super().__init__(w, gpu, epilogue, batch_invariant)
        self.needs_sorting = bool(  # however few the choices
            batch_invariant and gpu and not has_kernels(self._problem(gpu, torch.bfloat16, None, "choices"))
        )

    def linear(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(f"w must have shape [N, K]; got {self._experts} experts: use kgen.grouped_linear")

    def grouped_linear(
        self,
        x: Tensor | Activation,
        w: Weight,
        offsets: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        out: Tensor | None,
        out_dtype: torch.dtype | None,
        choose: Choose | None = None,
    ) -> Tensor:
        values, scales, dtype = self.checked_tokens(x, w)
        if len(shape := values.shape) != 2:
            checked_matrix("x", values, [values.dtype], "tokens, K")
        offsets = checked_tensor("offsets", offsets, _INT32, (self._experts + 1,), self._device)
        if rows is not None:
            rows = checked_tensor("rows", rows, _INT32, None, self._device).contiguous()
            if rows.dim() != 1:
                raise ArgumentError(f"rows must have shape [M]; got {list(rows.shape)}")
        m = shape[0] if rows is None else rows.shape[0]
        if m and not shape[0]:
            raise ArgumentError("x must have a token for rows to name; got none")
        if bias is not None:
            bias = checked_tensor("bias", bias, FLOATS, (self._experts, self._n), self._device)
        if out is not None:
            out_dtype = self._checked_out(out, out_dtype, (m, self._out_n))
        if self.gpu is None or m == 0:
            y = values.new_zeros((m, self._out_n), dtype=out_dtype or dtype) if out is None else out.clone()
            if m:
                tokens = values if scales is None else x
                reference.grouped_linear(tokens, w._plain, offsets, bias, rows, y, self._epilogue)
            return y if out is None else out.copy_(y)
        kind = shape, dtype, scales is None, out_dtype, choose, None if rows is None else Rows(m)
        run = self._runs.get(kind) or self._new_run(self.gpu, values.dtype, *kind)
        given = None if rows is None else {"rows": rows.data_ptr()}
        return run(self._arguments, values, scales, bias, out, offsets.contiguous(), given)

    def checked_tokens(self, x: Tensor | Activation, w: Weight) -> tuple[Tensor, Tensor | None, torch.dtype]:
        """Their values, any scales, and their float type."""
        if isinstance(x, Activation):
            self._check_activation(x, w)
            return x._values, x._scales, x._dtype
        values = checked_tensor("x", x, self._dtypes, None, self._device)
        self._check_floats(values)
        return values, None, values.dtype

    def loaded_run(
        self,
        gpu: Gpu,
        shape: Any,
        value_dtype: torch.dtype,
        dtype: torch.dtype,
        floats: bool,
        rows: Rows | None,
    ) -> call.Run:
        """For checked tokens. It takes all of a Run's arguments but the weights."""
        kind = shape, dtype, floats, None, None, rows
        return partial(self._runs.get(kind) or self._new_run(gpu, value_dtype, *kind), self._arguments)
