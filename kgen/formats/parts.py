"""How a format declares its tensors. Checking, cutting, stacking and saving all read this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from kgen.common.lazy import torch
from kgen.common.sizes import MAX_N

SHARED = 0  # as `rows`: the same for all experts, and for layers that are joined
ALL_ROWS = MAX_N  # as `rows`: one entry for a whole matrix

Tensors = dict[str, "torch.Tensor"]


@dataclass(frozen=True)
class Part:
    """One unpacked tensor, which `Weight.from_codes` takes under the part's name."""

    dtype: str  # a name in torch. A caller may give any float or integer type of the same kind
    shape: tuple[int, ...]
    rows: int = 1  # the weight rows that one entry along the first dimension serves
    columns: int = 0  # likewise along the second, if it follows K
    bounds: tuple[int, int] | None = None  # of integers
    optional: bool = False
    from_number: bool = False  # whether one number will do for it
    raw_dtypes: tuple[str, ...] = ()  # further types, which reach `completed` as they are
    meaning: str = ""  # for error messages, where the name does not say it


class Dice(Protocol):
    """The seeded random tensors from which a sweep makes a weight."""

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = ...) -> torch.Tensor: ...
    def normal(self, *shape: int) -> torch.Tensor: ...
    def near_one(self, *shape: int) -> torch.Tensor: ...
