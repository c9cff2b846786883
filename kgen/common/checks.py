"""Checks on tensor arguments. Each error names the argument, what was expected and what came."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from kgen.common.sizes import either
from kgen.errors import ArgumentError, ArgumentTypeError, DeviceError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def checked_tensor(
    name: str,
    value: Any,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> torch.Tensor:
    """Use the result in place of `value`: it is a copy, if `value`'s bytes are not its values."""
    try:  # every warm call comes this way, so the usual tensor passes in one expression
        if (
            type(value) in _PLAIN
            and value.dtype in dtypes
            and (value.is_cuda or value.is_cpu if device is None else value.device == device)
            and (shape is None or value.shape == shape)
            and value.data_ptr()
            and not (value.is_neg() or value.is_nested)
        ):
            return value
    except RuntimeError:  # it has no storage
        pass
    tensor = described_tensor(name, value, dtypes, shape, device)
    return tensor if _holds_its_values(tensor) else _resolved(name, tensor)


def described_tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> torch.Tensor:
    """Checks all but the bytes, which a traced tensor lacks. Its operator checks the real one."""
    if not isinstance(value, torch.Tensor):
        raise ArgumentTypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise ArgumentTypeError(f"{name} must be {either(dtypes)}; got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise ArgumentTypeError(f"{name} must be a dense tensor; got a sparse or nested one")
    if shape is not None and value.shape != tuple(shape):
        raise ArgumentError(f"{name} must have shape {list(shape)}; got {list(value.shape)}")
    if device is None:
        if not (value.is_cuda or value.is_cpu):
            raise ArgumentError(f"{name} must be on the CPU or a CUDA device; got {value.device}")
    elif value.device != device:
        raise ArgumentError(f"{name} must be on {device}, with the other tensors; got {value.device}")
    return value


def _holds_its_values(tensor: torch.Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH or tensor.is_neg():
        return False
    try:
        return tensor.data_ptr() != 0 or tensor.numel() == 0
    except RuntimeError:  # one of torch.func's wrappers
        return False


def _resolved(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A copy has its sign applied, its zeros written, or its collective awaited."""
    lazy = type(tensor).__torch_dispatch__ is not _NO_DISPATCH or tensor.is_neg() or tensor._is_zerotensor()
    if lazy and _holds_its_values(copy := tensor.clone()):
        return copy
    raise not_in_memory(name, tensor)


def not_in_memory(name: str, tensor: torch.Tensor) -> ArgumentTypeError:
    found = "a lazily negated one" if tensor.is_neg() else f"a {type(tensor).__name__} with no such memory"
    return ArgumentTypeError(f"{name} must be a plain tensor, whose memory holds its values; got {found}")


def checked_matrix(name: str, value: object, dtypes: Sequence[torch.dtype], axes: str) -> torch.Tensor:
    matrix = checked_tensor(name, value, dtypes)
    if matrix.dim() != 2:
        raise ArgumentError(f"{name} must have shape [{axes}]; got {list(matrix.shape)}")
    return matrix


def checked_output(
    name: str, value: object, dtypes: Sequence[torch.dtype], shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    out = checked_tensor(name, value, dtypes, shape, device)
    if out is not value:
        raise not_in_memory(name, cast(torch.Tensor, value))
    if not out.is_contiguous() and torch._debug_has_internal_overlap(out) == 1:
        raise ArgumentError(f"{name} must not repeat its elements; got strides {list(out.stride())}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{name} must not require grad, since autograd would not see it change")
    return out


def checked_float_type(name: str, dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise ArgumentTypeError(f"{name} must be {either(FLOATS)}; got {dtype!r}")
    return dtype


def refuse_capture(action: str, device: torch.device) -> None:
    """Kernels read a weight before their predecessor has finished, so no graph may write one."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise DeviceError(f"{action} waits for the GPU: call it outside CUDA graph capture")
