"""The shapes that test a specialization: either side of its tile's edges, and of its pipeline's length."""

from __future__ import annotations

from dataclasses import replace

from kgen.common.sizes import round_up
from kgen.kernels.mainloops import Spec
from kgen.kernels.mainloops.order import least_k

N_EDGES = ("under", "at", "over")
K_EDGES = ("short", "whole", "long", "ring")
EXPERTS = 5

_LONGEST_K = 16384  # keeps a check to a few milliseconds on a GPU, and to about a second emulated
_BAND_TOKENS = 2048  # corner_at, in templates/mainloops/gemm.cuh, turns a corner here


def _channels(spec: Spec, edge: str) -> int:
    """An output whose width is a multiple of 8 stays so, since its tilings may rely on that."""
    problem = spec.problem
    unit = problem.epilogue.parts * max(problem.weights.multiples[0], 1 if problem.out_n % 8 else 8)
    tile: int = spec.cluster_channels
    return max(unit, {"under": tile - unit, "at": tile, "over": tile + unit}[edge])


def _edge_ks(spec: Spec) -> dict[str, int]:
    """Slices are as many as K has room for, so these are the ends of the range that keeps their number."""
    edges = spec.edge_ks(_LONGEST_K)
    if not spec.slices:
        return edges
    least, most = least_k(spec.slices.number), min(least_k(2 * spec.slices.number), _LONGEST_K)
    return edges | {"short": least + 37, "whole": least, "long": most - 27}


def shaped(spec: Spec, n_edge: str, k_edge: str) -> Spec | None:
    """The same tiling on a problem at these edges, if it is legal and not too slow to check."""
    problem, k = spec.problem, _edge_ks(spec).get(k_edge)
    if k is None or k > _LONGEST_K:
        return None
    n, k = _channels(spec, n_edge), round_up(k, problem.weights.multiples[1])
    resized = replace(spec, layer=replace(problem, weights=problem.weights.with_rows(n), n=n, k=k))
    return None if resized.fault() else resized


def token_counts(spec: Spec) -> list[int]:
    """The largest gives a persistent block several tiles, one after another."""
    tile = spec.tokens
    counts = {1, max(1, tile - 1), tile, tile + 1}
    if spec.problem.k <= 2048:
        counts.add(4 * tile + 3)
    if spec.problem.k <= 64 and tile >= 32:
        counts.add(_BAND_TOKENS + tile + 1)
    return sorted(counts)
