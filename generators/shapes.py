"""The shapes that test a specialization: either side of its tile's edges, and of its pipeline's length."""

from __future__ import annotations

from dataclasses import replace

from kgen.formats import round_up
from kgen.kernels.mainloops import MmaSpec, Spec

N_EDGES = ("under", "at", "over")
K_EDGES = ("short", "whole", "long", "ring")
EXPERTS = 5

_LONGEST_K = 16384  # keeps a check to a few milliseconds on a GPU, and to about a second emulated
_BAND_TOKENS = 2048  # corner_at, in templates/gemm.cuh, turns a corner here


def _resized(spec: Spec, n: int, k: int) -> Spec:
    problem = spec.problem
    part_starts = (1, n // 2) if problem.storage == "bitnet" else ()
    return replace(spec, layer=replace(problem, n=n, k=k, part_starts=part_starts))


def _channels(spec: Spec, edge: str) -> int:
    """A problem whose N is a multiple of 8 stays so, since its tilings may rely on that."""
    unit = 16 if spec.problem.storage == "bitnet" else 1 if spec.problem.n % 8 else 8
    tile = spec.cluster_channels
    return max(unit, {"under": tile - unit, "at": tile, "over": tile + unit}[edge])


def _depth(spec: Spec, edge: str) -> int | None:
    block = spec.problem.scheme.block_k
    if isinstance(spec, MmaSpec):
        least, step, pipeline = 0, block, spec.depth * spec.warps_k * block
    else:
        step = spec.blocks * block
        least, pipeline = (spec.split - 1) * step, spec.split * spec.weight_stages * step
    if edge != "ring":
        return {"short": least + 37, "whole": least + 2 * step, "long": pipeline + 2 * step - 27}[edge]
    # mma.sync holds all of its tokens' K at once unless that is too much, so its ring needs a K of its own.
    if isinstance(spec, MmaSpec):
        for k in range(3 * pipeline + step + 5, _LONGEST_K, pipeline):
            if _resized(spec, spec.problem.n, k).stages > 1:  # type: ignore[union-attr]
                return k
    return None


def shaped(spec: Spec, n_edge: str, k_edge: str) -> Spec | None:
    """The same tiling on a problem at these edges, if it is legal and not too slow to check."""
    k = _depth(spec, k_edge)
    if k is None or k > _LONGEST_K:
        return None
    if spec.problem.storage in ("rows", "bitnet"):
        k = round_up(k, 32)
    resized = _resized(spec, _channels(spec, n_edge), k)
    return None if resized.fault() else resized


def token_counts(spec: Spec) -> list[int]:
    """The largest gives a resident block several tiles, one after another."""
    tile = spec.tokens
    counts = {1, max(1, tile - 1), tile, tile + 1}
    if spec.problem.k <= 2048:
        counts.add(4 * tile + 3)
    if spec.problem.k <= 64 and tile >= 32:
        counts.add(_BAND_TOKENS + tile + 1)
    return sorted(counts)
