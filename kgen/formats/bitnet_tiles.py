"""The weight layout of BitNet's GPU kernel: tiles of 16 rows by 32 two-bit weights."""

from __future__ import annotations

import torch

_OFFSET = 2
# A matrix splits as (row tile, row half, row in half, K tile, K half, pair of bits, byte). In memory the
# axes come in this order.
_STORED_ORDER = (0, 3, 1, 4, 2, 6, 5)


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
