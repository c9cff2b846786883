"""The base of formats whose codes index a few fixed levels, with a scale for each group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from kgen.common.lazy import torch
from kgen.common.tensors import in_groups
from kgen.formats.parts import Tensors
from kgen.formats.weights.grouped import GroupedFormat


@dataclass(frozen=True)
class LevelFormat(GroupedFormat):
    levels: ClassVar[tuple[float, ...]]  # by code

    def scales_for(self, largest: torch.Tensor) -> torch.Tensor:
        """From each group's largest magnitude."""
        return largest

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        """Each weight takes the nearest level."""
        distinct, k = sorted(set(self.levels)), rows.shape[1]
        ascending = rows.new_tensor(distinct)
        own_codes = rows.new_tensor([self.levels.index(level) for level in distinct], dtype=torch.uint8)
        groups = in_groups(rows, self.group_size or k)
        scales = self.scales_for(groups.abs().amax(-1))
        scaled = (groups / scales[..., None]).nan_to_num_(0.0, 0.0, 0.0).contiguous()  # a scale may be zero
        places = torch.bucketize(scaled, (ascending[1:] + ascending[:-1]) / 2, out_int32=True)
        return {"codes": own_codes[places].flatten(1)[:, :k], "scales": scales}

    def values(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return tensors["scales"].new_tensor(self.levels).double()[tensors["codes"][rows].int()]


def with_negatives(magnitudes: tuple[float, ...]) -> tuple[float, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))
