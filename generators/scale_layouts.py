"""The cases that DeepGEMM's scale-layout script imports from a module named `generators`."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import product

from kgen.formats.activations.e4m3 import FP8_BLOCK


def enumerate_sf_layout() -> Iterator[tuple[int, int, bool, int]]:
    """(mn, k, whether the scales come row-major, groups)."""
    return product((4096, 4097, 8192), (128, 7168, 7296), (True, False), (1, 2, 4))


def enumerate_k_grouped_sf_layout() -> Iterator[tuple[int, list[int], int]]:
    """(mn, each group's K, groups). The groups are uneven, and the same on every call."""
    generator = random.Random(0)
    for mn, (groups, most_blocks) in product((4096, 4097, 8192), ((1, 57), (8, 48), (72, 6), (128, 3))):
        yield mn, [FP8_BLOCK * generator.randint(1, most_blocks) for _ in range(groups)], groups
