"""The mainloops, a module each. Each owns its candidates, its cost and its tensor maps."""

from __future__ import annotations

from kgen.kernels.mainloops.base import Spec as Spec
from kgen.kernels.mainloops.mma import MmaSpec as MmaSpec
from kgen.kernels.mainloops.multistage import MultistageSpec as MultistageSpec
from kgen.kernels.mainloops.wgmma_rs import WgmmaRsSpec as WgmmaRsSpec
from kgen.kernels.mainloops.wgmma_ss import WgmmaSsSpec as WgmmaSsSpec
from kgen.kernels.problem import Problem

MAINLOOPS: dict[str, type[Spec]] = {
    kind.mainloop: kind for kind in (MmaSpec, MultistageSpec, WgmmaRsSpec, WgmmaSsSpec)
}

_LARGEST_OPTION = 1024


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
