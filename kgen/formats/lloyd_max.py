"""Lloyd-Max levels for one coordinate of a random unit vector, and their fit to int8."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

_CELLS = 16384
_DEVIATIONS = 8  # the density beyond is below 1e-13
_ROUNDS = 400
_OVERSHOOT = 1.8  # Lloyd's iteration creeps; any factor below 2 keeps it stable


@lru_cache(maxsize=256)
def lloyd_max_levels(k: int, bits: int = 4) -> tuple[float, ...]:
    """The ascending levels of least squared error for a density proportional to (1 - x²)^((k - 3) / 2)."""
    count = 1 << bits
    if k == 1:  # the coordinate is -1 or 1, and the two ends hit both
        return tuple(2 * i / (count - 1) - 1 for i in range(count))

    # With x = sin(angle) the density is cos(angle)^(k - 2), which has no pole even at k = 2.
    cell = min(math.pi / 2, _DEVIATIONS / math.sqrt(k)) / _CELLS
    angles = [(i + 0.5) * cell for i in range(_CELLS)]
    density = [math.cos(angle) ** (k - 2) for angle in angles]
    mass = [0.0, *accumulate(density)]
    moment = [0.0, *accumulate(d * math.sin(angle) for d, angle in zip(density, angles, strict=True))]

    def integrals(x: float) -> tuple[float, float]:
        position = math.asin(x) / cell
        i = int(position)
        part = position - i
        return mass[i] + part * density[i], moment[i] + part * (moment[i + 1] - moment[i])

    levels = [(2 * i + 1) / count * min(1.0, 2.5 / math.sqrt(k)) for i in range(count // 2)]
    for _ in range(_ROUNDS):
        edges = [(0.0, 0.0), *(integrals((a + b) / 2) for a, b in pairwise(levels)), (mass[-1], moment[-1])]
        centroids = ((high[1] - low[1]) / (high[0] - low[0]) for low, high in pairwise(edges))
        levels = [old + _OVERSHOOT * (new - old) for old, new in zip(levels, centroids, strict=True)]
    return (*(-level for level in reversed(levels)), *levels)


def fit_int8(levels: Sequence[float]) -> tuple[list[int], float]:
    """The int8 codes and the step whose products come closest to `levels`."""
    largest = max(map(abs, levels))

    def fit(top: int) -> tuple[float, list[int], float]:
        codes = [round(level / largest * top) for level in levels]
        pairs = list(zip(codes, levels, strict=True))
        step = sum(code * level for code, level in pairs) / sum(code * code for code in codes)
        return sum((code * step - level) ** 2 for code, level in pairs), codes, step

    return min(map(fit, range(64, 128)))[1:]
