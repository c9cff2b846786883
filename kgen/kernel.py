"""get_kernel and the Kernel it returns. With `arch` given, neither imports torch until a launch."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from kgen.common.environment import wants_invariance
from kgen.common.forks import cached_property, delaying_forks
from kgen.common.sizes import MAX_EXPERTS, MAX_M, checked_size
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format
from kgen.formats.format import as_format
from kgen.jit import cache
from kgen.jit.program import TYPICAL_SMS, checked_arch
from kgen.kernels.epilogues import epilogue_of
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.kernels.steps import Input, steps
from kgen.runtime.usage import needed
from kgen.select import dispatch

if TYPE_CHECKING:
    import torch

    from kgen.activation import Activation
    from kgen.jit.driver import Gpu
    from kgen.weight import Weight


class Kernel:
    """A compiled problem, tuned for one M and right for every M. `kgen.get_kernel` makes one.

    `spec`, `source` and `cubin` describe the GEMM that runs when x is a float tensor. Under
    torch.compile a call becomes `kgen.linear`'s operator, which chooses the GEMM by M.
    """

    _problem: Problem
    _m: int
    _gpu: Gpu | None
    _dispatch_tables: dict[bool, dispatch.DispatchTable]
    _override: Spec | None
    _spec: Spec

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("make a Kernel with kgen.get_kernel")

    @classmethod
    @delaying_forks()
    def _built(cls, problem: Problem, m: int, gpu: Gpu | None, spec: Spec | None) -> Kernel:
        self = object.__new__(cls)
        self._describe(problem, m, gpu, spec)
        programs = [render(kernel) for kernel in steps(self._spec, Input(floats=True))]
        with needed(spec or problem):
            (gpu or cache).compile_ahead(programs)
            for program in programs:
                (gpu.load if gpu else cache.cubin)(program)
        if gpu:
            _ = self._call  # made now, because torch.compile cannot trace its making
        return self

    def _describe(self, problem: Problem, m: int, gpu: Gpu | None, spec: Spec | None) -> None:
        self._problem, self._m, self._gpu, self._override = problem, m, gpu, spec
        self._dispatch_tables = {floats: dispatch.dispatch_table(problem, floats) for floats in (False, True)}
        self._spec = self._choose(gpu, floats=True)

    def _choose(self, gpu: Gpu | None, floats: bool) -> Spec:
        if self._override:
            return self._override if floats else self._override.for_activations()
        sms = gpu.sm_count if gpu else TYPICAL_SMS[self._problem.arch]
        return self._dispatch_tables[floats].choose(self._m, sms)

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def source(self) -> str:
        return render(self._spec).source

    @property
    def cubin(self) -> bytes:
        return cache.cubin(render(self._spec), self._gpu.driver_version if self._gpu else None)

    def __repr__(self) -> str:
        return f"Kernel({self._spec.name}, {self._problem.arch})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        return self  # it never changes

    def __getstate__(self) -> dict[str, Any]:
        """What was asked for, in stored keys. Nothing of the card is kept."""
        problem, tiling = self._problem, self._override and self._override.tiling
        return {
            "version": 1,
            "format": problem.format,
            "fields": problem.stored_fields,
            "m": self._m,
            "tiling": tiling,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:  # the first release pickled its attributes
            return self._describe(state["_layer"], state["_m"], None, state["_override"])
        problem = Problem.from_stored(state["format"], **state["fields"])
        self._describe(problem, state["m"], None, parse_tiling(problem, state["tiling"] or ""))

    @cached_property
    def _call(self) -> Any:
        from kgen.ops.pinned import PinnedCall  # which imports torch

        pinned = PinnedCall(self._problem, self._choose)
        return pinned.grouped_linear if self._problem.experts else pinned.linear

    def __call__(
        self,
        x: torch.Tensor | Activation,
        w: Weight,
        bias: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y: torch.Tensor = self._call(x, w, bias, out)
        return y


class GroupedKernel(Kernel):
    """A stack's Kernel. It takes what `kgen.grouped_linear` does."""

    def __call__(  # type: ignore[override]
        self,
        x: torch.Tensor | Activation,
        w: Weight,
        offsets: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        rows: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y: torch.Tensor = self._call(x, w, offsets, bias, rows, out)
        return y


@lru_cache(maxsize=4096)
def _memoized(problem: Problem, m: int, gpu: Gpu | None, spec: Spec | None) -> Kernel:
    return (GroupedKernel if problem.experts else Kernel)._built(problem, m, gpu, spec)


_forget_kernels = _memoized.cache_clear  # for when the tuning tables have changed


def get_kernel(
    format: str | Format,
    m: int,
    n: int,
    k: int,
    *,
    dtype: torch.dtype | str = "bfloat16",
    out_dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    arch: str | None = None,
    spec: Spec | None = None,
    experts: int = 0,
    activation: str | None = None,
    batch_invariant: bool | None = None,
    **options: Any,
) -> Kernel:
    """The kernel for x of [m, K] and a weight of [N, K], compiled or loaded, and memoized.

    It is for `device`, by default the current GPU. Given `arch` alone, it needs no GPU.
    `spec` overrides the choice of specialization. With `experts`, the weight is a stack and `m` counts all of
    its rows. With `activation`, the weight is a gate and an up projection, and the result is N / 2 wide.
    With `batch_invariant`, it gives the bits that `linear` does in that mode, whatever `m` and `spec` are.
    """
    format, m = as_format(format, **options), max(1, checked_size("m", m, 0, MAX_M))
    gpu = None
    if device is not None or arch is None:
        from kgen.runtime.devices import required_gpu  # which imports torch

        gpu = required_gpu(device)
        if arch is not None and checked_arch(arch) != gpu.arch:
            raise ArgumentError(f"arch must be {gpu.arch}, as device {device} is; got {arch}")
        arch = gpu.arch
    types = str(dtype), str(dtype if out_dtype is None else out_dtype)
    count = checked_size("experts", experts, 0, MAX_EXPERTS)
    use = epilogue_of(activation), wants_invariance(batch_invariant)
    problem = Problem(format, n, k, checked_arch(arch), *types, count, "offsets", *use)
    if spec is not None:
        _check_spec(spec, problem)
    return _memoized(problem, m, gpu, spec)


def _check_spec(spec: object, problem: Problem) -> None:
    if not isinstance(spec, Spec):
        raise ArgumentTypeError(
            f"spec must be a Kernel's spec, or a variant of one; got {type(spec).__name__}"
        )
    if spec.problem != problem:
        raise ArgumentError(f"spec must be for {problem}; got one for {spec.problem}")
    if not all(isinstance(value, int) for value in spec.options.values()):
        raise ArgumentTypeError(f"spec's options must be integers; got {spec.options}")
    if fault := spec.fault():
        raise ArgumentError(f"spec {spec.tiling!r} cannot be built: {fault}")
