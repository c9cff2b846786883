"""The base of formats whose rows have a scale for each group along K.

Packed, "groups" holds the `Group` structs of their scale rule as [groups, N], and "scales" a factor
for each row.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div, round_up
from kgen.common.tensors import in_groups, spread
from kgen.formats.parts import SHARED, Dice, Part, Tensors
from kgen.formats.weights.base import WeightFormat

_GROUP_ROWS = 4  # a group's rows are padded to 16 bytes, for bulk copies


@dataclass(frozen=True)
class GroupedFormat(WeightFormat):
    """A float scale for each `group_size` weights, which must be one of the options. None is a whole row."""

    scale_rule = "formats/scales/groups.cuh"
    grouped = True
    promoted = True

    @cached_property
    def group_size(self) -> int | None:
        size: int | None = self.format.group_size
        return size

    @property
    def group_bits(self) -> int:
        """What one group's scale, with any zero point, takes in memory."""
        return 32

    @property
    def group_bytes(self) -> int:
        return self.group_bits // 8

    def group_k(self, k: int) -> int:
        return self.group_size or round_up(k, self.block_k)

    def arguments(self, packed: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return {"scales": packed["scales"], "groups": packed["groups"]}

    def parts(self, n: int, k: int) -> dict[str, Part]:
        return {
            "scales": Part("float32", (n, ceil_div(k, self.group_size or k)), columns=self.group_size or 0),
            "g_idx": Part("int32", (k,), SHARED, optional=True, meaning="act-order"),  # each column's group
        }

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        shape = self.parts(n, k)["scales"].shape
        scales = (1 << dice.integers(0, 5, *shape)) / 256 * dice.integers(1, 4, *shape)
        return super().random(dice, n, k) | {"scales": scales}

    def values(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        """float64 [rows, K]: what the codes stand for, before their scales."""
        return tensors["codes"][rows].double()

    def by_column(self, tensors: Tensors, name: str, rows: slice) -> torch.Tensor:
        own, k = tensors[name][rows], tensors["codes"].shape[1]
        return own[:, tensors["g_idx"]] if "g_idx" in tensors else spread(own, self.group_size or k, k)

    def operands(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return self.values(tensors, rows) * self.by_column(tensors, "scales", rows)

    def scaled(
        self, products: torch.Tensor, token_scales: torch.Tensor | None, tensors: Tensors, rows: slice
    ) -> torch.Tensor:
        return products if token_scales is None else products * token_scales

    def dequantize(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return self.operands(tensors, rows)

    def pack_parts(self, parts: Tensors) -> Tensors:
        words, factors = self.to_words(parts)
        n, count, *more = words.shape
        groups = words.new_zeros((count, round_up(n, _GROUP_ROWS), *more))
        groups[:, :n] = words.transpose(0, 1)
        others = {name: part for name, part in parts.items() if part.dim() < 2}
        return {"groups": groups, "scales": factors, **others}

    def unpack_parts(self, packed: Tensors, k: int) -> Tensors:
        others = dict(packed)
        words = others.pop("groups")[:, : len(packed["scales"])].transpose(0, 1)
        return others | self.from_words(words.clone(memory_format=torch.contiguous_format), packed, k)

    def to_words(self, parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """The `Group` structs as int32 [N, groups, ...], and each row's factor."""
        powers = _row_powers(parts["scales"])
        return (parts["scales"] / powers[:, None]).view(torch.int32), powers

    def from_words(self, words: torch.Tensor, packed: Tensors, k: int) -> Tensors:
        return {"scales": words.view(torch.float32) * packed["scales"][:, None]}


def group_means(rows: torch.Tensor, size: int) -> torch.Tensor:
    """float32 [rows, groups]. The last group may be short."""
    counts = in_groups(torch.ones_like(rows[0]), size).sum(-1)
    return (in_groups(rows, size).sum(-1, dtype=torch.float64) / counts).float()


def _row_powers(scales: torch.Tensor) -> torch.Tensor:
    """The power of two that, divided out, brings each row's largest scale to between 2^13 and 2^14.

    Weights decoded to fp16 then stay in its range whatever their size. The division is always exact.
    """
    exponents = scales.view(torch.int32) >> 23 & 0xFF
    most_that_is_exact = (exponents.masked_fill(scales == 0, 0xFF).amin(1) - 1).clamp_(min=0)
    shifts = torch.minimum(exponents.amax(1) - (127 + 13), most_that_is_exact).clamp_(min=-64)
    return (shifts + 127 << 23).view(torch.float32)
