"""How wide a weight becomes when its groups are uneven. Needs no torch.

Kernels know only equal runs of columns. So each group is stored as whole runs, padded with columns that
meet a zero, and the tokens are gathered into that order. The last run may be short.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from kgen.common.sizes import ceil_div, round_up
from kgen.formats import Format, GroupedFormat, weight_format
from kgen.formats.format import as_format

_OCTET = 8  # the gather writes 16 bytes at a time


def cut_counts(size: int, start: int, stop: int) -> list[int]:
    """How many of columns `start:stop` fall in each group that they touch, with groups in order."""
    return [min(first + size, stop) - max(first, start) for first in range(start - start % size, stop, size)]


def needs_padding(counts: Sequence[int], size: int) -> bool:
    return any(count % size for count in counts[:-1])


def gathered_width(counts: Sequence[int], size: int) -> int:
    """The stored columns, for groups of `counts` columns in runs of `size`."""
    return sum(round_up(count, size) for count in counts[:-1]) + round_up(counts[-1], _OCTET)


def fitting_format(format: Format, counts: Sequence[int]) -> Format:
    """With the largest group_size that needs no padding, or else the one that takes the fewest bits."""
    weights = cast(GroupedFormat, weight_format(format))
    sizes = [size for size in weights.options["group_size"] if size and size <= format.group_size]

    def bits(size: int) -> int:
        width = gathered_width(counts, size)
        return width * format.bits + ceil_div(width, size) * weights.group_bits

    unpadded = [size for size in sizes if not needs_padding(counts, size)]
    return as_format(format, group_size=max(unpadded) if unpadded else min(sizes, key=bits))
