"""Which kernels a problem has, and which of them runs a given M. Needs neither torch nor a GPU."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import exp, inf, prod
from pathlib import Path

from kgen.common.forks import cached_property
from kgen.common.sizes import MAX_M, round_up
from kgen.jit import cache
from kgen.jit.program import TYPICAL_SMS
from kgen.kernels import space
from kgen.kernels.epilogues import IDENTITY
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import OWN_ROUTINGS, Problem
from kgen.kernels.render import Renderable
from kgen.kernels.steps import kernels_of
from kgen.select import cost, picks, tables
from kgen.select.correction import estimate

_WIDEST_GAP = 8  # the ratio between neighbouring M buckets, as between the first two of space.M_BUCKETS
_PREFILL = 512  # from here on M is a prompt's length, and seldom a bucket
_CORRECTED = 70  # the survey seldom looked further down the cost model's list
_TILE_STEP = 32  # tall tiles are multiples of this, so a run of so many counts needs as many of them
_SHORTLIST = 24
_BUCKETS_BELOW = 4
_LENGTHS = 4  # of prompts, that stand for a bucket's
_NEIGHBOURS = 6
_TRUST, _REACH = 0.06, 2.0  # the share taken off a neighbour's estimate, and the distance over which it fades


def ranked(problem: Problem, m: int, floats: bool) -> list[Spec]:
    """The candidates for one kind of input, with the cost model's favourite first."""
    usable = [spec for spec in space.candidates(problem, m) if floats or not spec.takes_floats]
    sms = TYPICAL_SMS[problem.arch]
    usable.sort(key=lambda spec: cost.estimate(spec, m, sms))
    return sorted(usable[:_CORRECTED], key=lambda spec: estimate(spec, m, sms)) + usable[_CORRECTED:]


def neighbours(problem: Problem, m: int, candidates: Iterable[Spec]) -> dict[Spec, float]:
    """Those that measured fastest on the nearest problems, with their distances."""
    usable = {spec.tiling: spec for spec in candidates}
    found: dict[Spec, float] = {}
    for distance, tiling in tables.nearest(problem, m):
        if tiling in usable and len(found) < _NEIGHBOURS:
            found.setdefault(usable[tiling], distance)
    return found


def _fastest(specs: Iterable[Spec], to_beat: Mapping[int, float], distances: Mapping[Spec, float]) -> Spec:
    def time(spec: Spec) -> float:
        discount = 1 - _TRUST * exp(-distances.get(spec, inf) / _REACH)
        sms = TYPICAL_SMS[spec.problem.arch]
        return prod(min(discount * estimate(spec, m, sms), other) for m, other in to_beat.items())

    return min(specs, key=time)


def _thinned(m_buckets: list[int], measured: Container[int]) -> list[int]:
    """At most ten. Measured ones are the last to go, unless that leaves a long run of M with no kernel."""
    below, above = dict(zip(m_buckets[1:], m_buckets)), dict(zip(m_buckets, m_buckets[1:]))

    def worth(m: int) -> tuple[bool, bool, float, int]:
        gap = above[m] / below[m]
        return gap > _WIDEST_GAP, m in measured, gap, m

    kept, queue = set(m_buckets), sorted(map(worth, m_buckets[1:-1]))
    while len(kept) > len(space.M_BUCKETS):
        *_, m = known = heapq.heappop(queue)
        if known != worth(m):  # a neighbour has gone since, which only adds to its worth
            heapq.heappush(queue, worth(m))
        else:
            kept.remove(m)
            above[below[m]], below[above[m]] = above[m], below[m]
    return sorted(kept)


def _tuned(problem: Problem, floats: bool) -> Iterator[tuple[int, Spec]]:
    """What won without the epilogue, which is little of the work, counts too. So does what won without batch
    invariance, if it can add in the right order. The problem's own come last.
    """
    for invariant, epilogue in dict.fromkeys(
        product((False, problem.batch_invariant), (IDENTITY, problem.epilogue))
    ):
        measured = replace(problem, epilogue=epilogue, batch_invariant=invariant)
        for m, tiling in tables.points(measured, floats).items():
            if (found := parse_tiling(measured, tiling)) and not (spec := found.for_problem(problem)).fault():
                yield m, spec


class DispatchTable:
    """A problem's kernels for one kind of input: one for each bucket, and so at most ten."""

    def __init__(self, problem: Problem, floats: bool) -> None:
        self._problem, self._floats = problem, floats
        self._tuned = {m: spec for m, spec in _tuned(problem, floats) if floats or not spec.takes_floats}
        self._specs = dict(self._tuned)
        self._m_buckets = _thinned(sorted({*self._tuned, *space.m_buckets(problem)}), self._tuned)
        self._has_new_picks = False
        self._weighed: dict[tuple[int, int], Spec] = {}  # by M and SMs

    @cached_property
    def _key(self) -> str:
        return picks.key_of(self._problem, self._floats, {m: spec.tiling for m, spec in self._tuned.items()})

    @cached_property
    def _cached_picks(self) -> dict[int, str]:
        return picks.find(self._key, cache.folders())

    def keep_picks(self, folder: Path) -> None:
        """Spare later processes the ranking that this one has needed."""
        self._has_new_picks = False
        if tilings := {m: spec.tiling for m, spec in self._specs.copy().items() if m not in self._tuned}:
            picks.keep(folder, self._key, tilings)

    def _below(self, bucket: int) -> list[Spec]:
        """A smaller tile often fills the card better, so the kernels of the buckets below are tried too."""
        index = self._m_buckets.index(bucket)
        return [self._at(each) for each in reversed(self._m_buckets[max(0, index - _BUCKETS_BELOW) : index])]

    def _at(self, bucket: int) -> Spec:
        if bucket not in self._specs:
            cached = parse_tiling(self._problem, self._cached_picks.get(bucket, ""))
            self._specs[bucket] = cached or self._pick(bucket)
            self._has_new_picks |= not cached
        return self._specs[bucket]

    def _pick(self, bucket: int) -> Spec:
        candidates = ranked(self._problem, bucket, self._floats)
        shortlist = candidates[:_SHORTLIST]
        # A problem this narrow fills the card only with more tiles of tokens.
        if self._problem.n < 16 * TYPICAL_SMS[self._problem.arch]:
            shortlist += self._below(bucket)
        distances = neighbours(self._problem, bucket, candidates)
        return _fastest([*shortlist, *distances], self._times_to_beat(bucket), distances)

    def _times_to_beat(self, bucket: int) -> dict[int, float]:
        """By M. A prompt has any length, so its bucket's kernel fills the gaps that those below leave."""
        index, sms = self._m_buckets.index(bucket), TYPICAL_SMS[self._problem.arch]
        if bucket < _PREFILL * (self._problem.experts or 1) or not index:
            return {bucket: inf}
        start, others = self._m_buckets[index - 1], self._below(bucket)
        counts = [round(start * (bucket / start) ** (step / _LENGTHS)) for step in range(1, _LENGTHS + 1)]
        times = {m: min(estimate(spec, m, sms) for spec in others) for m in counts}
        last = bucket == self._m_buckets[-1]  # whose kernel alone takes every M above it
        return times | {2 * bucket: inf} if last else times

    def choose(self, m: int, sms: int) -> Spec:
        spec = self._nearby(m, sms)
        if self._has_new_picks and cache.compiling_allowed() and (folder := cache.writable_folder()):
            self.keep_picks(folder)
        return spec

    def _nearby(self, m: int, sms: int) -> Spec:
        bucket = self._m_buckets[min(bisect_left(self._m_buckets, m), len(self._m_buckets) - 1)]
        if bucket < m or (bucket == m and m in self._tuned):
            return self._at(bucket)
        if m > 2 * _TILE_STEP:  # prompts' lengths seldom repeat, and weighing takes most of a millisecond
            m = min(round_up(m, _TILE_STEP), bucket)
        if (m, sms) not in self._weighed:
            specs = dict.fromkeys([self._at(bucket), *self._below(bucket)])
            self._weighed[m, sms] = min(specs, key=lambda spec: estimate(spec, m, sms))
        return self._weighed[m, sms]

    def up_to(self, max_m: int) -> list[Spec]:
        """Everything that `choose` can return for M up to `max_m`, on any card."""
        return [self._at(bucket) for bucket in self._m_buckets[: bisect_left(self._m_buckets, max_m) + 1]]


def dispatch_table(problem: Problem, floats: bool) -> DispatchTable:
    return _dispatch_table(problem, floats and len(problem.activations.prologues) == 1, tables.user_paths())


@lru_cache(maxsize=4096)
def _dispatch_table(problem: Problem, floats: bool, _tables: tuple[str, ...]) -> DispatchTable:
    return DispatchTable(problem, floats)


@lru_cache(maxsize=4096)
def has_kernels(problem: Problem) -> bool:
    """Batch invariance can rule out the only mainloop that takes unsorted rows."""
    return not problem.batch_invariant or bool(space.candidates(problem, 1))


def routed_each_way(problem: Problem) -> list[Problem]:
    """`moe` meets a Weight's stack under either routing, by the number of tokens."""
    if problem.schedule not in OWN_ROUTINGS or problem.weights.borrowed:
        return [problem]
    return list(filter(has_kernels, (replace(problem, routing=routing) for routing in OWN_ROUTINGS)))


def all_kernels(problem: Problem, max_m: int = MAX_M) -> list[Renderable]:
    """Every kernel that the runtime can ask for on this problem, from any kind of input."""
    kinds = (False,) if problem.weights.borrowed else (True, False)
    known = [dispatch_table(each, floats) for each in routed_each_way(problem) for floats in kinds]
    specs = [spec for table in known for spec in table.up_to(max_m)]
    return list(dict.fromkeys(kernel for spec in specs for kernel in kernels_of(spec)))
