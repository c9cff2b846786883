"""What the drop-ins share: checking a caller's own tensors, and finding the kernels that read them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from kgen.common.checks import FLOATS, checked_tensor
from kgen.common.sizes import MAX_K, MAX_M, MAX_N, float_name
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format
from kgen.formats.activations.e4m3 import FP8_BLOCK
from kgen.formats.weights.borrowed import laid_out
from kgen.jit.driver import Gpu
from kgen.jit.program import Launch
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import QuantizeSpec
from kgen.kernels.render import Renderable
from kgen.runtime import call
from kgen.runtime.prologue import LonePrologue, lone
from kgen.runtime.usage import loaded_kernel

MAX_GRID_ROWS = 65535
NO_STATIC_SCALE = {"static_scale": 0}
_FLOAT32 = struct.Struct("f")
_FLOAT32_MAX = torch.finfo(torch.float32).max


def checked_tokens(name: str, value: object, dtypes: Sequence[torch.dtype]) -> torch.Tensor:
    x = checked_tensor(name, value, dtypes)
    shape = x.shape
    if not shape or not 0 < shape[-1] <= MAX_K or x.numel() > MAX_M * shape[-1]:
        raise ArgumentError(
            f"{name} must have shape [..., K], with K from 1 to {MAX_K} and at most {MAX_M} rows; "
            f"got {list(shape)}"
        )
    return x


def geometry(x: torch.Tensor) -> tuple[torch.device, tuple[int, ...], int]:
    """The device, the leading dimensions and the width."""
    shape = tuple(x.shape)  # which slices several times faster than a torch.Size
    return x.device, shape[:-1], shape[-1]


def check_channels(name: str, n: int) -> None:
    if not 0 < n <= MAX_N:
        raise ArgumentError(f"N of {name} must be from 1 to {MAX_N}; got {n}")


def checked_scales(name: str, value: object, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Scales of this shape, perhaps with a last dimension of 1, which kernels take without a costly view.

    They may also come as a vector, a column or a row, or as one for all.
    """
    scales = checked_tensor(name, value, FLOATS, None, device)
    given = scales.shape
    if given == shape or given == (*shape, 1):
        return scales
    if scales.numel() == 1:
        return scales.reshape(()).expand(shape)
    count = torch.Size(shape).numel()
    if given in ((count,), (count, 1), (1, count)):
        return scales.reshape(shape)
    raise ArgumentError(f"{name} must have shape {list(shape)} or hold one value; got {list(given)}")


def checked_float32(name: str, value: Any) -> float:
    """The number, rounded to float32."""
    if type(value) is not float and not _is_number(value):
        raise ArgumentTypeError(f"{name} must be a number; got {value!r}")
    if not abs(value) <= _FLOAT32_MAX:
        raise ArgumentError(f"{name} must be finite in float32; got {value}")
    rounded: float = _FLOAT32.unpack(_FLOAT32.pack(value))[0]
    return rounded


def _is_number(value: object) -> bool:
    return not isinstance(value, bool) and hasattr(value, "__float__") and not getattr(value, "ndim", None)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous from a multiple of 16 bytes: the tensor itself, or a copy for this call."""
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def rows_storage(codes: torch.Tensor, row_bytes: int) -> str:
    """How a dense row-major weight lies, as `laid_out` names it."""
    return "bytes" if (codes.data_ptr() | row_bytes) & 15 else "rows"


@lru_cache(maxsize=4096)
def rows_plan(
    gpu: Gpu,
    scheme: str,
    n: int,
    k: int,
    storage: str,
    out_dtype: torch.dtype,
    scale_rows: int = FP8_BLOCK,
    experts: int = 0,
    routing: str = "offsets",
) -> call.Plan:
    out = float_name("the output", out_dtype)
    weights = laid_out(Format(scheme), storage, scale_rows=scale_rows)
    problem = Problem(weights, n, k, gpu.arch, out_dtype=out, experts=experts, routing=routing)
    return call.plan(gpu, problem)


@lru_cache(maxsize=4096)
def helper(gpu: Gpu, kind: Callable[..., Renderable], *options: object) -> Launch:
    """Launches the kernel of `kind(arch, *options)`. A warm call builds no spec."""
    return loaded_kernel(gpu, kind(gpu.arch, *options))


@lru_cache(maxsize=1024)
def quantizer(gpu: Gpu, scheme: str, k: int, dtype: torch.dtype, **options: Any) -> LonePrologue:
    problem = Problem(Format(scheme, **options), 1, k, gpu.arch, float_name("x", dtype))
    return lone(gpu, QuantizeSpec.of(problem), problem)
