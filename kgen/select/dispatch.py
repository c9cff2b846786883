"""Which kernels a layer has, and which of them runs a given M. Needs neither torch nor a GPU."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import lru_cache
from math import prod
from pathlib import Path

from kgen.common.forks import cached_property
from kgen.formats import MAX_M
from kgen.jit import cache
from kgen.kernels import space
from kgen.kernels.mainloops import MmaSpec, Spec, parse_tiling
from kgen.kernels.problem import Layer
from kgen.kernels.prologues import ExpandSpec, gatherer_of, pickers_of, quantizer_of
from kgen.kernels.render import Renderable
from kgen.select import picks, tables
from kgen.select.cost import estimate

_WIDEST_GAP = 8  # the ratio between neighbouring anchors, as between the first two of space.ANCHORS
_PREFILL = 512  # from here on M is a prompt's length, and seldom an anchor
_SHORTLIST = 24


def takes_floats(spec: Spec) -> bool:
    """Whether the GEMM quantizes its own tokens."""
    return bool(spec.fused) and spec.layer.preparation == "quantize"


def for_quantized_input(spec: Spec) -> Spec:
    return replace(spec, fused=0) if isinstance(spec, MmaSpec) and takes_floats(spec) else spec


def ranked(layer: Layer, m: int, floats: bool) -> list[Spec]:
    """The candidates for one kind of input, with the cost model's favourite first."""
    usable = [spec for spec in space.candidates(layer, m) if floats or not takes_floats(spec)]
    return sorted(usable, key=lambda spec: estimate(spec, m, space.TYPICAL_SMS[layer.arch]))


def _fastest(specs: Iterable[Spec], anchor: int) -> Spec:
    """A prefill kernel must also suit the counts around its anchor, whose tiles fill the card otherwise."""

    def cost(spec: Spec) -> float:
        prefill = anchor >= _PREFILL * (spec.layer.experts or 1)
        counts = (anchor * 3 // 4, anchor, anchor * 3 // 2) if prefill else (anchor,)
        return prod(estimate(spec, m, space.TYPICAL_SMS[spec.layer.arch]) for m in counts)

    return min(specs, key=cost)


def _thinned(anchors: list[int], measured: Container[int]) -> list[int]:
    """At most ten. Measured ones are the last to go, unless that leaves a long run of M with no kernel."""
    below, above = dict(zip(anchors[1:], anchors)), dict(zip(anchors, anchors[1:]))

    def worth(m: int) -> tuple[bool, bool, float, int]:
        gap = above[m] / below[m]
        return gap > _WIDEST_GAP, m in measured, gap, m

    kept, queue = set(anchors), sorted(map(worth, anchors[1:-1]))
    while len(kept) > len(space.ANCHORS):
        *_, m = known = heapq.heappop(queue)
        if known != worth(m):  # a neighbour has gone since, which only adds to its worth
            heapq.heappush(queue, worth(m))
        else:
            kept.remove(m)
            above[below[m]], below[above[m]] = above[m], below[m]
    return sorted(kept)


class Menu:
    """A layer's kernels for one kind of input: one for each anchor, and so at most ten."""

    def __init__(self, layer: Layer, floats: bool) -> None:
        self._layer, self._floats = layer, floats
        tuned = {m: parse_tiling(layer, tiling) for m, tiling in tables.points(layer, floats).items()}
        self._tuned = {m: spec for m, spec in tuned.items() if spec and (floats or not takes_floats(spec))}
        self._specs = dict(self._tuned)
        self._anchors = _thinned(sorted({*self._tuned, *space.anchors(layer)}), self._tuned)
        self._has_new_picks = False

    @cached_property
    def _key(self) -> str:
        return picks.key_of(self._layer, self._floats, {m: spec.tiling for m, spec in self._tuned.items()})

    @cached_property
    def _cached_picks(self) -> dict[int, str]:
        return picks.find(self._key, cache.folders())

    def keep_picks(self, folder: Path) -> None:
        """Spare later processes the ranking that this one has needed."""
        self._has_new_picks = False
        if tilings := {m: spec.tiling for m, spec in self._specs.copy().items() if m not in self._tuned}:
            picks.keep(folder, self._key, tilings)

    def _below(self, anchor: int) -> list[Spec]:
        """A smaller tile often fills the card better, so the kernels of two anchors below are tried too."""
        index = self._anchors.index(anchor)
        return [self._at(each) for each in reversed(self._anchors[max(0, index - 2) : index])]

    def _at(self, anchor: int) -> Spec:
        if anchor not in self._specs:
            cached = parse_tiling(self._layer, self._cached_picks.get(anchor, ""))
            self._specs[anchor] = cached or self._pick(anchor)
            self._has_new_picks |= not cached
        return self._specs[anchor]

    def _pick(self, anchor: int) -> Spec:
        shortlist = ranked(self._layer, anchor, self._floats)[:_SHORTLIST]
        # A layer this narrow fills the card only with more tiles of tokens.
        if self._layer.n < 16 * space.TYPICAL_SMS[self._layer.arch]:
            shortlist += self._below(anchor)
        return _fastest(shortlist, anchor)

    def choose(self, m: int, sms: int) -> Spec:
        spec = self._nearby(m, sms)
        if self._has_new_picks and cache.compiling_allowed() and (folder := cache.writable_folder()):
            self.keep_picks(folder)
        return spec

    def _nearby(self, m: int, sms: int) -> Spec:
        anchor = self._anchors[min(bisect_left(self._anchors, m), len(self._anchors) - 1)]
        if anchor < m or (anchor == m and m in self._tuned):
            return self._at(anchor)
        return min([self._at(anchor), *self._below(anchor)], key=lambda spec: estimate(spec, m, sms))

    def up_to(self, max_m: int) -> list[Spec]:
        """Everything that `choose` can return for M up to `max_m`, on any card."""
        return [self._at(anchor) for anchor in self._anchors[: bisect_left(self._anchors, max_m) + 1]]


def menu(layer: Layer, floats: bool) -> Menu:
    return _menu(layer, floats and layer.preparation == "quantize", tables.user_paths())


@lru_cache(maxsize=4096)
def _menu(layer: Layer, floats: bool, _tables: tuple[str, ...]) -> Menu:
    return Menu(layer, floats)


def kernels_for(spec: Spec, floats: bool) -> list[Renderable]:
    """What one call launches, in order."""
    layer = spec.layer
    kernels: list[Renderable] = []
    if floats and not takes_floats(spec) and (quantizer := quantizer_of(layer)):
        kernels.append(quantizer)
    if layer.preparation == "expand" and not spec.fused:
        kernels.append(ExpandSpec(layer.arch, layer.k))
    return [*kernels, spec]


def all_kernels(layer: Layer, max_m: int = MAX_M) -> list[Renderable]:
    """Every kernel that the runtime can ask for on this layer, from either kind of input."""
    kernels: list[Renderable] = [first] if (first := quantizer_of(layer) or gatherer_of(layer)) else []
    kernels += pickers_of(layer)
    for floats in (True, False):
        for spec in menu(layer, floats).up_to(max_m):
            kernels += kernels_for(spec, floats)
    return list(dict.fromkeys(kernels))
