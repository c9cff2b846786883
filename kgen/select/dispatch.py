"""Which kernels a problem has, and which of them runs a given M. Needs neither torch nor a GPU."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import exp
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
from kgen.select import cost, picks, prompts, tables
from kgen.select.correction import estimate

_WIDEST_GAP = 8  # the ratio between neighbouring M buckets, as between the first two of space.M_BUCKETS
_CORRECTED = 70  # the survey seldom looked further down the cost model's list
_SHORTLIST = 24
_BUCKETS_BELOW = 4
_FURTHEST = 4  # times the last bucket: with more waves than that, how full the last one is no longer counts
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


def _shortlist(problem: Problem, m: int, floats: bool) -> dict[Spec, float]:
    """The cost model's favourites and the neighbours' winners, each with a factor on its estimate."""
    candidates = ranked(problem, m, floats)
    distances = neighbours(problem, m, candidates)
    discounts = {spec: 1 - _TRUST * exp(-distance / _REACH) for spec, distance in distances.items()}
    return dict.fromkeys(candidates[:_SHORTLIST], 1.0) | discounts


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
    """A problem's kernels for one kind of input, at most ten.

    Each bucket that is tuned, or of a batch's size, has one. Prompts get the places that are left.
    """

    def __init__(self, problem: Problem, floats: bool) -> None:
        self._problem, self._floats = problem, floats
        self._tuned = {m: spec for m, spec in _tuned(problem, floats) if floats or not spec.takes_floats}
        self._m_buckets = _thinned(sorted({*self._tuned, *space.m_buckets(problem)}), self._tuned)
        self._largest_batch = prompts.largest_batch(problem)
        self._batches = [m for m in self._m_buckets if m <= self._largest_batch]
        self._picks: dict[int, list[Spec]] = {}  # by bucket, and those for prompts under MAX_M
        self._has_new_picks = False
        self._weighed: dict[tuple[int, int], Spec] = {}  # by M and SMs

    @cached_property
    def _key(self) -> str:
        return picks.key_of(self._problem, self._floats, {m: spec.tiling for m, spec in self._tuned.items()})

    @cached_property
    def _cached_picks(self) -> picks.Tilings:
        return picks.find(self._key, cache.folders())

    def keep_picks(self, folder: Path) -> None:
        """Spare later processes the ranking that this one has needed."""
        self._has_new_picks = False
        if tilings := {m: [spec.tiling for spec in specs] for m, specs in self._picks.copy().items()}:
            picks.keep(folder, self._key, tilings)

    def _picked(self, m: int, pick: Callable[[], list[Spec]]) -> list[Spec]:
        if m not in self._picks:
            cached = [parse_tiling(self._problem, tiling) for tiling in self._cached_picks.get(m, ())]
            if m in self._cached_picks and all(cached):
                self._picks[m] = list(filter(None, cached))
            else:
                self._picks[m], self._has_new_picks = pick(), True
        return self._picks[m]

    def _at(self, bucket: int) -> Spec:
        return self._tuned.get(bucket) or self._picked(bucket, lambda: [self._pick(bucket)])[0]

    def _below(self, m: int) -> list[Spec]:
        """A smaller tile often fills the card better, so the kernels of the buckets below are tried too."""
        below = self._batches[: bisect_left(self._batches, m)]
        return [self._at(bucket) for bucket in reversed(below[-_BUCKETS_BELOW:])]

    def _pick(self, bucket: int) -> Spec:
        factors, sms = _shortlist(self._problem, bucket, self._floats), TYPICAL_SMS[self._problem.arch]
        # A problem this narrow fills the card only with more tiles of tokens.
        specs = [*factors, *(self._below(bucket) if self._problem.n < 16 * sms else ())]
        return min(specs, key=lambda spec: factors.get(spec, 1) * estimate(spec, bucket, sms))

    def _for_prompts(self) -> list[Spec]:
        tuned = [self._tuned[m] for m in self._m_buckets[len(self._batches) :] if m in self._tuned]
        held = [*tuned, *self._below(MAX_M)]
        return [*held, *self._picked(MAX_M, lambda: self._pick_for_prompts(held))]

    def _pick_for_prompts(self, held: list[Spec]) -> list[Spec]:
        problem, sms = self._problem, TYPICAL_SMS[self._problem.arch]
        places = len(space.M_BUCKETS) - len({*held, *map(self._at, self._batches)})
        if not places:
            return []
        factors: dict[Spec, float] = {}
        for m in prompts.octaves(problem):
            factors |= _shortlist(problem, m, self._floats)
        # The sweeps test the buckets' candidates, and an octave need not be a bucket.
        buckets = (m for m in space.m_buckets(problem) if m > self._largest_batch)
        tested = {spec for m in buckets for spec in space.candidates(problem, m)}
        specs = [spec for spec in factors if spec in tested]
        return prompts.cover(
            held, specs, places, lambda spec, m: factors.get(spec, 1) * estimate(spec, m, sms)
        )

    def choose(self, m: int, sms: int) -> Spec:
        spec = self._nearby(m, sms)
        if self._has_new_picks and cache.compiling_allowed() and (folder := cache.writable_folder()):
            self.keep_picks(folder)
        return spec

    def _bucket_of(self, m: int) -> int:
        return self._m_buckets[min(bisect_left(self._m_buckets, m), len(self._m_buckets) - 1)]

    def _nearby(self, m: int, sms: int) -> Spec:
        bucket = self._bucket_of(m)
        if bucket <= m and bucket in self._tuned:
            return self._tuned[bucket]
        # Prompts' lengths seldom repeat, and weighing takes about a millisecond.
        if m > 2 * prompts.TILE_STEP:
            m = min(round_up(m, prompts.TILE_STEP), bucket if m <= bucket else _FURTHEST * bucket)
        if (m, sms) not in self._weighed:
            batch = bucket <= self._largest_batch
            specs = [self._at(bucket), *self._below(bucket)] if batch else self._for_prompts()
            self._weighed[m, sms] = min(dict.fromkeys(specs), key=lambda spec: estimate(spec, m, sms))
        return self._weighed[m, sms]

    def up_to(self, max_m: int) -> list[Spec]:
        """Everything that `choose` can return for M up to `max_m`, on any card."""
        last = self._bucket_of(max_m)
        specs = [self._at(bucket) for bucket in self._batches if bucket <= last]
        return specs + self._for_prompts() if last > self._largest_batch else specs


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
