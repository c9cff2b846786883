"""The weights of BitNet's GPU kernel: tiles of 16 by 32 two-bit codes, and a scale for each run of rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div
from kgen.formats.parts import ALL_ROWS, Part, Tensors
from kgen.formats.weights.base import WeightFormat
from kgen.formats.weights.signed import W2A8

_OFFSET = 2
# A matrix splits as (row tile, row half, row in half, K tile, K half, pair of bits, byte). In memory the
# axes come in this order.
_STORED_ORDER = (0, 3, 1, 4, 2, 6, 5)


@dataclass(frozen=True)
class BitnetTiles(W2A8):
    part_starts: tuple[int, ...] = ()  # the rows at which the next scale takes over

    scale_rule = "formats/scales/parts.cuh"
    loader = "formats/loaders/bitnet.cuh"
    borrowed = True
    multiples = (16, 32)
    storage = "bitnet"

    @property
    def tma_ready(self) -> bool:
        return False

    @property
    def layout_fields(self) -> dict[str, Any]:
        return super().layout_fields | ({"part_starts": self.part_starts} if self.part_starts else {})

    def row_bytes(self, k: int) -> int:
        return ceil_div(k, 4)

    def loading_rounds(self, depth: int) -> int:
        return 2

    def with_rows(self, n: int) -> WeightFormat:
        return replace(self, part_starts=(1, n // 2))

    def parts(self, n: int, k: int) -> dict[str, Part]:
        return {"scales": Part("float32", (len(self.part_starts) + 1,), ALL_ROWS)}

    def scaled(
        self, products: torch.Tensor, token_scales: Any, tensors: Tensors, rows: slice
    ) -> torch.Tensor:
        """A token's scale divides."""
        channels = torch.arange(rows.start, rows.stop, device=products.device)
        parts = (channels[:, None] >= channels.new_tensor(self.part_starts)).sum(1)
        return products / token_scales * tensors["scales"][parts]

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return to_tiles(codes).view(torch.uint8)


def to_tiles(weight: torch.Tensor) -> torch.Tensor:
    """[N, K] integers from -2 to 1 as int8 [N, K / 4]."""
    n, k = weight.shape
    split = (weight + _OFFSET).to(torch.uint8).reshape(n // 16, 2, 8, k // 32, 2, 4, 4)
    a, b, c, d = split.permute(_STORED_ORDER).unbind(-1)
    return (a | b << 2 | c << 4 | d << 6).reshape(n, k // 4).contiguous().view(torch.int8)


def from_tiles(packed: torch.Tensor) -> torch.Tensor:
    n, k = packed.shape[0], 4 * packed.shape[1]
    stored = packed.reshape(n // 16, k // 32, 2, 2, 8, 4)
    pairs = torch.stack([stored >> shift & 3 for shift in (0, 2, 4, 6)], dim=-1)
    return pairs.movedim(tuple(range(7)), _STORED_ORDER).reshape(n, k).to(torch.int8) - _OFFSET
