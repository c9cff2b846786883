"""Decides what to measure next, keeps the compilers ahead of the GPU, and writes the table."""

from __future__ import annotations

import random
import shlex
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from kgen.common.forks import cached_property
from kgen.common.jsonfile import read_object
from kgen.errors import ArgumentError, CacheMissError, DeviceError
from kgen.jit import jobs as compile_jobs
from kgen.kernels import space
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.runtime.devices import required_gpu
from kgen.select import dispatch, tables
from kgen.tuning.bench import Bench, WrongResultError
from kgen.tuning.journal import Journal, Key

_BATCH = 128  # kernels to one run of the compilers
_TURN = 12  # candidates that a point tries before the next has its turn

Batch = list[tuple["Point", list[Spec]]]


@dataclass(frozen=True)
class Point:
    problem: Problem
    m: int
    floats: bool  # the input still has to be quantized

    @property
    def key(self) -> Key:
        return tables.key_of(self.problem, self.floats), self.m

    @cached_property
    def ranked(self) -> dict[str, Spec]:
        return {spec.tiling: spec for spec in dispatch.ranked(self.problem, self.m, self.floats)}


def points_for(problem: Problem, m: int) -> list[Point]:
    """Float input is a point of its own only where a GEMM could quantize it."""
    fusable = not problem.weights.borrowed and any(spec.takes_floats for spec in space.candidates(problem, m))
    return [Point(problem, m, floats) for floats in (False, True)[: 1 + fusable]]


def proposals(point: Point, tried: set[str], best: Spec | None, count: int) -> list[Spec]:
    """`best` itself, if untried. Then in turn: the cost model's next favourite, a neighbour, and a gamble."""
    chosen = {best.tiling: best} if best and best.tiling not in tried else {}
    fresh = [tiling for tiling in point.ranked if tiling not in tried and tiling not in chosen]
    words = set(best.tiling.split()) if best else set()
    neighbours = sorted(fresh, key=lambda tiling: len(words - set(tiling.split())))
    chance = random.Random(len(tried))
    gambles = sorted(enumerate(fresh), key=lambda ranked: (ranked[0] + 5) * chance.random())
    orders = [iter(fresh), iter(neighbours), iter(tiling for _, tiling in gambles)]
    for order in islice(cycle(orders), min(count - len(chosen), len(fresh))):
        tiling = next(tiling for tiling in order if tiling not in chosen)
        chosen[tiling] = point.ranked[tiling]
    return list(chosen.values())


class _Standings:
    """The table that is being extended, and the measurements that may change it."""

    def __init__(self, path: Path, card: str) -> None:
        self._path, self._card = path, card
        self._table = tables.read(path) if path.exists() else {}
        if self._table and (other := read_object(path).get("card")) and other != card:
            raise ArgumentError(f"{path} was tuned on {other}, and this GPU is {card}: name another table")
        self.save()  # so that a path that cannot be written costs no tuning
        self.journal = Journal(path.with_name(path.name + ".journal"), card)

    def entry(self, point: Point) -> str | None:
        return self._table.get(point.key[0], {}).get(point.m)

    def incumbent(self, point: Point) -> Spec | None:
        """The kernel to beat: this table's, or else that of a table which this one would overrule."""
        tiling = self.entry(point) or tables.points(point.problem, point.floats).get(point.m)
        spec = parse_tiling(point.problem, tiling) if tiling else None
        return spec if spec and (point.floats or not spec.takes_floats) else None

    def update(self, point: Point) -> None:
        """An entry gives way only once it has itself been measured: its own journal may be lost."""
        incumbent = self.incumbent(point)
        if incumbent and incumbent.tiling not in self.journal.times[point.key]:
            return
        if best := self.journal.best(point.key):
            self._table.setdefault(point.key[0], {})[point.m] = best
        elif incumbent and self.entry(point):
            del self._table[point.key[0]][point.m]  # it failed

    def save(self) -> None:
        tables.write(self._path, self._table, self._card)


def _batches(points: Sequence[Point], standings: _Standings) -> Iterator[Batch]:
    """Whichever points have had the fewest tries go first, so a resumed run stays fair."""
    tried = {point: set(standings.journal.times[point.key]) for point in points}
    while tried:
        batch: Batch = []
        for point in sorted(tried, key=lambda point: len(tried[point]) // _TURN)[: _BATCH // _TURN]:
            if specs := proposals(point, tried[point], standings.incumbent(point), _TURN):
                tried[point].update(spec.tiling for spec in specs)
                batch.append((point, specs))
            else:
                del tried[point]
        yield batch


def _compiled(batch: Batch, jobs: int | None, driver_version: int) -> dict[Spec, compile_jobs.Result]:
    specs = [spec for _, specs in batch for spec in specs]
    results = compile_jobs.compile_all(
        map(render, specs), jobs=jobs, driver_version=driver_version, progress=False
    )
    return dict(zip(specs, results, strict=True))


class _Run:
    def __init__(self, standings: _Standings, deadline: float) -> None:
        self._standings, self._journal, self._deadline = standings, standings.journal, deadline
        self._bench: Bench | None = None
        self.measured = self.wrong = 0

    @property
    def over(self) -> bool:
        return time.monotonic() >= self._deadline

    def measure(self, point: Point, specs: list[Spec], built: dict[Spec, compile_jobs.Result]) -> None:
        if self.over:
            return
        bench, incumbent = self._prepared(point), self._standings.incumbent(point)
        try:
            for spec in takewhile(lambda _: not self.over, specs):
                if failure := built[spec].failure:
                    tqdm.write(failure, file=sys.stderr)
                    if spec == incumbent and not all(result.failure for result in built.values()):
                        self._journal.note_failure(point.key, spec.tiling)  # the compiler itself works
                elif not built[spec].spill_bytes or spec == incumbent:
                    self._time(bench, point, spec)
        finally:
            self._standings.update(point)

    def _prepared(self, point: Point) -> Bench:
        if self._bench is None or self._bench.problem != point.problem:
            self._bench = None  # frees the last problem's weights first
            torch.cuda.empty_cache()
            self._bench = Bench(point.problem)
        self._bench.prepare(point.m, point.floats)
        return self._bench

    def _time(self, bench: Bench, point: Point, spec: Spec) -> None:
        self._journal.note_attempt(point.key, spec.tiling)
        try:
            microseconds = bench.microseconds(spec)
        except WrongResultError as error:
            self._journal.note_failure(point.key, spec.tiling)
            tqdm.write(f"{spec.name} gave a wrong result at M = {point.m}: {error}", file=sys.stderr)
            self.wrong += 1
        except (CacheMissError, torch.cuda.OutOfMemoryError):
            raise  # not this kernel's doing
        except RuntimeError as error:
            self._journal.note_failure(point.key, spec.tiling)
            raise DeviceError(
                f"{spec.name} faulted at M = {point.m}, which ends this process's use of the GPU. "
                f"Run the same command to carry on without it. The fault: {error}"
            ) from error
        else:
            self._journal.note_time(point.key, spec.tiling, round(microseconds, 2))
            self.measured += 1


class Outcome(NamedTuple):
    measured: int  # kernels
    wrong: int
    untuned: int  # points that still have no entry


def extend_table(points: Sequence[Point], path: Path, seconds: float, jobs: int | None = None) -> Outcome:
    start, standings = time.monotonic(), _Standings(path, torch.cuda.get_device_name())
    for point in points:
        standings.update(point)  # the journal may be ahead of the table, or have outlived it
    run, batches = _Run(standings, start + seconds), _batches(points, standings)
    driver_version = required_gpu("cuda").driver_version
    ahead: deque[tuple[Batch, Future[dict[Spec, compile_jobs.Result]]]] = deque()
    with ThreadPoolExecutor(2) as compilers, tqdm(total=round(seconds), unit="s", desc="tuning") as bar:
        try:
            while not run.over:
                for batch in islice(batches, 3 - len(ahead)):
                    ahead.append((batch, compilers.submit(_compiled, batch, jobs, driver_version)))
                if not ahead:
                    break
                batch, built = ahead.popleft()
                for point, specs in batch:
                    run.measure(point, specs, built.result())
                standings.save()
                bar.set_postfix(kernels=run.measured, refresh=False)
                bar.update(round(min(seconds, time.monotonic() - start)) - bar.n)
        except torch.cuda.OutOfMemoryError as error:
            raise DeviceError(f"the GPU has too little free memory to tune these shapes: {error}") from error
        finally:
            compilers.shutdown(wait=False, cancel_futures=True)
            standings.save()
    return Outcome(run.measured, run.wrong, sum(not standings.entry(point) for point in set(points)))


def tune(points: Sequence[Point], path: Path, seconds: float, jobs: int | None = None) -> int:
    """Extends the table at `path`, for a command. Returns an exit status: 1 if any kernel was wrong."""
    measured, wrong, untuned = extend_table(points, path, seconds, jobs)
    print(f"{measured} kernels measured, {wrong} wrong.")
    if untuned:
        print(f"{untuned} of {len(set(points))} entries are still missing: run the same command again.")
    print(f"To use the table: export KGEN_TABLES={shlex.quote(str(path.resolve()))}")
    return int(wrong > 0)
