"""The legal specializations of a problem: the one list that selection, tuning and the sweeps draw on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product

from kgen.formats import MAX_M, ceil_div
from kgen.jit.program import HOPPER
from kgen.kernels.mainloops import MmaSpec, Spec, WgmmaRsSpec, WgmmaSsSpec
from kgen.kernels.mainloops.mma import BY_BLOCK, BY_WARP
from kgen.kernels.mainloops.wgmma import can_stage, serves_wgmma
from kgen.kernels.problem import INDEXED_TOKENS, Problem
from kgen.kernels.routing import busiest, likely_token_tiles

# The token counts for which a problem's kernels are chosen. Any other M runs on a neighbour's.
M_BUCKETS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
_EXPERT_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 256, 1024)  # tokens for each expert

# A typical card of each architecture. The set of kernels must not depend on the card at hand.
TYPICAL_SMS = {"sm_80": 108, "sm_86": 84, "sm_89": 128, HOPPER: 132, "sm_100": 148, "sm_120": 170}

_FEW_TOKEN_WARPS = ((1, 4), (1, 8), (1, 16), (2, 2), (2, 4), (2, 8), (3, 4), (4, 2), (4, 4), (7, 2))  # N by K
_MANY_TOKEN_WARPS = ((4, 1), (4, 2), (8, 1))
_SPLITS = (2, 3, 4, 6, 7)
_RS_TOKENS = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
_SS_CHANNELS = (32, 48, 64, 96, 112, 128, 192, 256)


def m_buckets(problem: Problem) -> tuple[int, ...]:
    if not problem.experts:
        return M_BUCKETS
    return tuple(sorted({8, *(min(tokens * problem.experts, MAX_M) for tokens in _EXPERT_BUCKETS)}))


def candidates(problem: Problem, m: int) -> list[Spec]:
    """The specializations worth a try at `m` tokens. Each of them is right for every M."""
    tokens = busiest(problem, m)
    legal = _legal([*_mma(problem, tokens), *_wgmma(problem, m)])
    # Many scales to a block, or a very long K, can leave no room for a tall tile.
    for fewer in (32, 16, 8, 4, 2, 1):
        if not legal and fewer < tokens:
            legal = _legal(_mma(problem, fewer))
    return legal


def _legal(specs: Iterable[Spec]) -> list[Spec]:
    return [spec for spec in specs if spec.fault() is None]


def specs(problem: Problem) -> list[Spec]:
    """Every specialization that some bucket has as a candidate."""
    return list(dict.fromkeys(spec for m in m_buckets(problem) for spec in candidates(problem, m)))


def _mma(problem: Problem, m: int) -> Iterator[Spec]:
    if m > 32 and serves_wgmma(problem):
        return
    heights = [next(tokens for tokens in (1, 2, 4, 8, 16, 32) if tokens >= m)] if m <= 32 else [32, 64]
    stacks = product((1, 2), _FEW_TOKEN_WARPS) if m <= 32 else product((1, 2, 4), _MANY_TOKEN_WARPS)
    for tokens, (row_tiles, (warps_n, warps_k)) in product(heights, stacks):
        if warps_k > max(2, problem.blocks) or row_tiles * warps_n > 16:
            continue
        rounds = ceil_div(problem.blocks, warps_k)
        depths = sorted({min(depth, rounds) for depth in (1, 2, 4, 8 if rounds <= 8 else 4)})
        for depth, fused in product(depths, _fusions(problem, tokens, warps_n)):
            yield MmaSpec(problem, tokens, row_tiles, warps_n, warps_k, depth, fused)


def _fusions(problem: Problem, tokens: int, warps_n: int) -> list[int]:
    """Fusing repeats work for every block or warp, so it suits few tokens."""
    by_block = tokens <= {"expand": 16, "quantize": 4, None: 0}[problem.preparation]
    if problem.preparation is None:
        by_warp = 1 < tokens <= 8 and warps_n <= 2
    else:
        by_warp = problem.preparation == "expand" and by_block and warps_n == 1
    return [0, *[BY_BLOCK] * by_block, *[BY_WARP] * by_warp]


def _wgmma(problem: Problem, total: int) -> Iterator[Spec]:
    if not serves_wgmma(problem):
        return
    m = busiest(problem, total)
    shapes: list[WgmmaRsSpec | WgmmaSsSpec] = []
    if problem.scheme.decoder != "bytes":
        deepest = min(problem.blocks, (512 if m <= 256 else 256) // problem.scheme.block_k)
        blocks = [depth for depth in (1, 2, 4) if depth <= max(1, deepest)]
        stacks = [(1, 1), (2, 1), (3, 1), (4, 1) if m <= 128 else (2, 2)]
        for (warpgroups, row_tiles), tokens, depth in product(
            stacks, _token_tiles(problem, _RS_TOKENS, m), blocks
        ):
            shapes.append(WgmmaRsSpec(problem, warpgroups, row_tiles, tokens, blocks=depth))
    else:
        heights = {64: (1, 1), 128: (2, 1), 192: (3, 1), 256: (2, 2)}
        for tokens, channels in product(_token_tiles(problem, tuple(heights), m), _SS_CHANNELS):
            if m <= 256 or channels >= 96:
                shapes.append(WgmmaSsSpec(problem, *heights[tokens], channels))
    for shape in shapes:
        yield from _schedules(shape, total)


def _token_tiles(problem: Problem, sizes: tuple[int, ...], m: int) -> list[int]:
    """The sizes that cover `m` most tightly with each sensible number of tiles."""
    if problem.schedule == "indices":
        sizes = tuple(size for size in sizes if INDEXED_TOKENS % size == 0)
    counts = range(ceil_div(m, sizes[-1]), max(1, ceil_div(m, 64 if m <= 512 else 128)) + 1)
    if m > 8 * sizes[-1]:  # with this many tiles the last one matters little
        return [size for size in sizes if size >= 128]
    return sorted({next(size for size in sizes if size * count >= m) for count in counts})


def _schedules(shape: WgmmaRsSpec | WgmmaSsSpec, m: int) -> Iterator[Spec]:
    """The ways to spread one shape of tile over the card."""
    problem, sms = shape.problem, TYPICAL_SMS[HOPPER]
    tiles = likely_token_tiles(problem, m, shape.tokens) * ceil_div(problem.n, shape.channels)
    stageable = can_stage(problem) and shape.piece_columns >= 16
    # Staging in rounds leaves more shared memory to the rings, which only wide tiles are short of.
    rounds = (1,) if shape.columns <= 64 else (1, 2) if shape.decodes else (1, 2, 4)
    stagings = sorted({ceil_div(shape.pieces, count) for count in rounds}) if stageable else [0]
    clusters = [(1, 1, staging) for staging in stagings]
    clusters += [(1, 2, staging) for staging in stagings if shape.tokens >= 128 and m > 128]
    clusters += [(split, 1, 0) for split in _SPLITS if tiles * split <= 2 * sms]
    tile = partial(
        type(shape), problem, shape.warpgroups, shape.row_tiles, shape.columns, blocks=shape.blocks
    )
    for (split, pair, staging), resident in product(clusters, (1, 2)):
        yield tile(split=split, pair=pair, resident=resident, staging=staging)
