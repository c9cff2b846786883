"""The order in which a kernel adds up a dot product. Two kernels of one order give the same bits."""

from __future__ import annotations

from typing import NamedTuple


class Order(NamedTuple):
    instruction: str  # whose rounding it has, and whose share of K at a time
    scaled: str  # what takes a group's scales: "operands" or "results"
    # The blocks of K that each accumulator takes, starting from zero. These are then added, first to last.
    slices: tuple[range, ...]
