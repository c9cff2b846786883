"""A Weight as the arguments of a PyTorch operator, and the way back from them to the Weight."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from kgen.formats import Format

_LIVE: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class Operands:
    """Made with the weight, because torch.compile can read attributes but could not trace the making."""

    def __init__(self, w: Any) -> None:
        # Text, since torch.compile may turn integers into symbols. Like layers share compiled code.
        # It holds the whole shape, since a stack and its first expert start at the same addresses.
        self.description = json.dumps([w._format.scheme, w._format.options, w.shape, list(w._tensors)])
        # Parameters keep their shapes static, and CUDA graphs read them in place instead of copying them.
        self.storage: list[torch.Tensor] = [torch.nn.Parameter(t, False) for t in w._tensors.values()]
        first = _LIVE.setdefault(_key(self.description, self.storage), w)
        self._answers_for_us = None if first is w else first  # an earlier Weight in the same storage


class Described(NamedTuple):
    format: Format
    n: int
    k: int
    names: list[str]


def described(description: str) -> Described:
    scheme, options, (*_, n, k), names = json.loads(description)
    return Described(Format(scheme, **options), n, k, names)


def living_in(description: str, storage: Sequence[torch.Tensor]) -> Any:
    """The Weight, or None."""
    return _LIVE.get(_key(description, storage))


def _key(description: str, storage: Sequence[torch.Tensor]) -> Hashable:
    return (description, *[tensor.data_ptr() for tensor in storage])
