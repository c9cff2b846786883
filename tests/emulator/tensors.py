"""Which addresses a kernel may touch: those of live CPU tensors whose pointers someone has taken.

Importing this module wraps Tensor.data_ptr for good, because a Weight takes its pointers once and may
do so outside any `emulated()` block.
"""

from __future__ import annotations

import weakref

import torch

_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
_data_ptr = torch.Tensor.data_ptr


def _recording_data_ptr(tensor: torch.Tensor) -> int:
    address = _data_ptr(tensor)
    if address and tensor.is_cpu:
        storage = tensor.untyped_storage()
        _storages[id(storage)] = storage
    return address


torch.Tensor.data_ptr = _recording_data_ptr  # type: ignore[method-assign, assignment]


def live_storages() -> list[torch.UntypedStorage]:
    return [storage for reference in _storages.valuerefs() if (storage := reference()) is not None]


def address_ranges(storages: list[torch.UntypedStorage]) -> list[int]:
    """Sorted first and past-the-end addresses, starting with an empty range at 0."""
    bounds = [0, 0]
    for begin, size in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        if begin < bounds[-1]:  # storages made from one buffer can overlap
            bounds[-1] = max(bounds[-1], begin + size)
        else:
            bounds += begin, begin + size
    return bounds
