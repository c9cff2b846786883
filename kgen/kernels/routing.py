"""How tokens spread over experts. The host never sees a routing, so it plans for a random one."""

from __future__ import annotations

import math
from functools import lru_cache
from statistics import NormalDist

from kgen.common.sizes import ceil_div
from kgen.kernels.problem import Problem

MOST_UNSORTED = 32


def busiest(problem: Problem, m: int) -> int:
    """The tokens that few experts exceed."""
    if not problem.ragged:
        return 1 if problem.schedule == "choices" else m
    mean = m / problem.experts
    return min(m, math.ceil(mean + 2.5 * math.sqrt(mean)))


def sorts(experts: int, tokens: int, top_k: int) -> bool:
    """Whether to put rows in expert order. Few choices seldom share an expert, and are not worth it."""
    choices = tokens * top_k
    return choices > MOST_UNSORTED or (tokens > 1 and 4 * choices > experts)


def weights_read(problem: Problem, m: int) -> float:
    """The experts that get any token."""
    return experts_used(problem.experts, m) if problem.experts else 1


def most_token_tiles(problem: Problem, m: int, tokens: int) -> int:
    if not problem.ragged:
        return ceil_div(m, tokens)
    return min(m, (m + problem.experts * (tokens - 1)) // tokens)


def likely_token_tiles(problem: Problem, m: int, tokens: int) -> int:
    return _ragged_tiles(problem.experts, m, tokens) if problem.ragged else ceil_div(m, tokens)


def experts_used(experts: int, m: int) -> float:
    return experts * (1 - (1 - 1 / experts) ** m)


@lru_cache(maxsize=4096)
def _ragged_tiles(experts: int, m: int, tokens: int) -> int:
    own = NormalDist(m / experts, math.sqrt(m / experts))
    certain = max(1, int((own.mean - 4 * own.stdev) / tokens))
    edges = range(certain * tokens, min(m, int(own.mean + 4 * own.stdev) + 1), tokens)
    further = certain - 1 + sum(1 - own.cdf(edge + 0.5) for edge in edges)
    return max(1, round(experts_used(experts, m) + experts * further))
