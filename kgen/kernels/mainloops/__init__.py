"""One frozen description for each GEMM specialization. Constructing one compiles nothing."""

from __future__ import annotations

from kgen.kernels.mainloops.mma import MmaSpec as MmaSpec
from kgen.kernels.mainloops.wgmma import WgmmaRsSpec as WgmmaRsSpec
from kgen.kernels.mainloops.wgmma import WgmmaSsSpec as WgmmaSsSpec
from kgen.kernels.problem import Problem

Spec = MmaSpec | WgmmaRsSpec | WgmmaSsSpec
MAINLOOPS: dict[str, type[Spec]] = {kind.mainloop: kind for kind in (MmaSpec, WgmmaRsSpec, WgmmaSsSpec)}

_LARGEST_OPTION = 1024
_PACED_BYTES = 32 << 10  # a block that reads fewer is done sooner than a late one could start


def late_trigger(spec: Spec, blocks: int, sms: int) -> bool:
    """Whether the next kernel should start only once this one is past its wait.

    Or else each SM that this grid leaves empty would take several blocks of a later one, and delay it.
    """
    problem = spec.problem
    loads_early = not (problem.experts or problem.borrowed)
    tile_bytes = spec.channels * problem.weight_row_bytes + spec.tokens * problem.operand_row_bytes
    busy = tile_bytes >= _PACED_BYTES * spec.split
    # `resident` allows a margin of registers, so a small block may fit twice all the same.
    crowdable = spec.resident > 1 or (spec.threads <= 256 and 2 * blocks > sms)
    # A narrow problem's few large blocks take up to a quarter longer unpaced.
    sparse = isinstance(spec, MmaSpec) and spec.threads > 256 and not spec.fused and 2 * blocks < sms
    return blocks < sms and loads_early and busy and (crowdable or sparse)


def parse_tiling(problem: Problem, tiling: str) -> Spec | None:
    """The spec that `Spec.tiling` wrote, or None if this problem, or this release, has no such kernel."""
    try:
        mainloop, *pairs = tiling.split()
        options = {name: int(value) for name, value in (pair.split("=") for pair in pairs)}
        if max(map(abs, options.values())) > _LARGEST_OPTION:
            return None
        spec = MAINLOOPS[mainloop](problem, **options)
    except (KeyError, TypeError, ValueError):
        return None
    return None if spec.fault() else spec
