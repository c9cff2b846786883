"""Small seeded samples that still cover a space."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def covering(items: Sequence[T], features: Callable[[T], Iterable[Hashable]], seed: int) -> list[T]:
    """Items that together have every feature that any item has. Each adds as many new ones as it can."""
    numbers: dict[Hashable, int] = {}
    owned = [{numbers.setdefault(feature, len(numbers)) for feature in features(item)} for item in items]
    generator = random.Random(seed)
    # An item's gain only ever falls, so only the best one's needs bringing up to date.
    queue = [(-len(mine), generator.random(), index) for index, mine in enumerate(owned)]
    heapq.heapify(queue)
    missing, chosen = set(numbers.values()), []
    while missing:
        promised, tie, index = heapq.heappop(queue)
        gain = len(owned[index] & missing)
        if gain == -promised:
            missing -= owned[index]
            chosen.append(items[index])
        elif gain:
            heapq.heappush(queue, (-gain, tie, index))
    return chosen
