"""The legal specializations of a problem: the one list that selection, tuning and the sweeps draw on.

These functions are public as `kgen.space`, which names a problem `layer`.
"""

from __future__ import annotations

from collections.abc import Iterable

from kgen.common.sizes import MAX_M
from kgen.kernels.mainloops import MAINLOOPS, Spec
from kgen.kernels.problem import Problem
from kgen.kernels.routing import MOST_UNSORTED

# The token counts for which a problem's kernels are chosen. Any other M runs on a neighbour's.
M_BUCKETS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
_EXPERT_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 256, 1024)  # tokens for each expert


def m_buckets(layer: Problem) -> tuple[int, ...]:
    if not layer.experts:
        return M_BUCKETS
    if layer.schedule == "choices":
        return 2, 8, MOST_UNSORTED
    return tuple(sorted({8, *(min(tokens * layer.experts, MAX_M) for tokens in _EXPERT_BUCKETS)}))


def candidates(layer: Problem, m: int) -> list[Spec]:
    """The specializations worth a try at `m` tokens. Each of them is right for every M."""
    serving = [kind for kind in MAINLOOPS.values() if kind.serves(layer)]
    usual = _legal(spec for kind in serving for spec in kind.candidates(layer, m, alone=len(serving) == 1))
    fallbacks = (_legal(specs) for kind in serving for specs in kind.fallbacks(layer, m))
    return usual or next(filter(None, fallbacks), [])


def _legal(specs: Iterable[Spec]) -> list[Spec]:
    return [spec for spec in specs if spec.fault() is None]


def specs(layer: Problem) -> list[Spec]:
    """Every specialization that some bucket has as a candidate."""
    return list(dict.fromkeys(spec for m in m_buckets(layer) for spec in candidates(layer, m)))
