"""The rules for a Weight's live tensors: where they may live, what may be adopted, and when to wait."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from kgen.common.checks import checked_tensor, not_in_memory
from kgen.errors import ArgumentError, ArgumentTypeError, DeviceError

_ALIGNMENT = 16
_MEANINGS = {"columns": "g_idx (act-order)", "input_scale": "static input scale"}


def meaning_of(name: str) -> str:
    """What a user calls a packed tensor."""
    return _MEANINGS.get(name, name)


def checked_storage(tensors: object, like: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if not isinstance(tensors, Mapping):
        raise ArgumentTypeError(f"tensors must be a dict of tensors; got {type(tensors).__name__}")
    if tensors.keys() != like.keys():
        raise ArgumentError(f"tensors must hold {list(like)}; got {list(tensors)}")
    adopted, device = {}, None
    for name, model in like.items():
        tensor = checked_tensor(f"tensors[{name!r}]", tensors[name], [model.dtype], model.shape, device)
        if tensor is not tensors[name]:
            raise not_in_memory(f"tensors[{name!r}]", tensors[name])
        if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT:
            raise ArgumentError(
                f"tensors[{name!r}] must be contiguous and start on a multiple of {_ALIGNMENT} bytes; "
                f"got strides {list(tensor.stride())} at address {tensor.data_ptr():#x}"
            )
        # A tensor of our own keeps its address even if the owner assigns to its parameter's `.data`.
        adopted[name], device = tensor.detach(), tensor.device
    return adopted


def check_same_layout(other: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]) -> None:
    """Of two weights of one format and shape. A captured graph launches the kernels of one layout."""
    for name in sorted(other.keys() ^ own.keys()):
        wanted, got = ("have", "none") if name in own else ("not have", "one")
        raise ArgumentError(f"other must {wanted} a {meaning_of(name)}, to match this weight; got {got}")
    if "columns" in own and len(other["columns"]) != len(own["columns"]):
        raise ArgumentError(
            f"other's groups must pad to {len(own['columns'])} columns, as this weight's do; "
            f"got {len(other['columns'])}"
        )


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        target = None
    if target is None or target.type not in ("cpu", "cuda"):
        raise ArgumentError(f"device must be the CPU or a CUDA device; got {device!r}")
    if target.type == "cpu":
        return torch.device("cpu")
    if (target.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"device is {target}, but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device()) if target.index is None else target


def await_filling(device: torch.device) -> None:
    """For new storage, which only this stream has written. Its first reader may be on any stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def await_all_streams(device: torch.device) -> None:
    """For storage that others hold, and may be reading or writing on any stream."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
