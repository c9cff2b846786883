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

import torch
from tqdm import tqdm

from kgen.common.forks import cached_property
from kgen.common.jsonfile import read_object
from kgen.errors import ArgumentError, CacheMissError, DeviceError
from kgen.jit import jobs as compile_jobs
from kgen.kernels import space
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import Layer
from kgen.kernels.render import render
from kgen.runtime.devices import required_gpu
from kgen.select import dispatch as select
from kgen.select import tables
from kgen.tuning.bench import Bench, WrongResultError
from kgen.tuning.journal import Journal, Key

_BATCH = 128  # kernels to one run of the compilers
_TURN = 12  # candidates that a problem tries before the next has its turn

Batch = list[tuple["Problem", list[Spec]]]


@dataclass(frozen=True)
class Problem:
    layer: Layer
    m: int
    floats: bool  # the input still has to be quantized

    @property
    def key(self) -> Key:
        return tables.key_of(self.layer, self.floats), self.m

    @cached_property
    def ranked(self) -> dict[str, Spec]:
        return {spec.tiling: spec for spec in select.ranked(self.layer, self.m, self.floats)}


def problems_for(layer: Layer, m: int) -> list[Problem]:
    """Float input is a problem of its own only where a GEMM could quantize it."""
    fusable = not layer.borrowed and any(map(select.takes_floats, space.candidates(layer, m)))
    return [Problem(layer, m, floats) for floats in (False, True)[: 1 + fusable]]


def proposals(problem: Problem, tried: set[str], best: Spec | None, count: int) -> list[Spec]:
    """`best` itself, if untried. Then in turn: the cost model's next favourite, a neighbour, and a gamble."""
    chosen = {best.tiling: best} if best and best.tiling not in tried else {}
    fresh = [tiling for tiling in problem.ranked if tiling not in tried and tiling not in chosen]
    words = set(best.tiling.split()) if best else set()
    neighbours = sorted(fresh, key=lambda tiling: len(words - set(tiling.split())))
    chance = random.Random(len(tried))
    gambles = sorted(enumerate(fresh), key=lambda ranked: (ranked[0] + 5) * chance.random())
    orders = [iter(fresh), iter(neighbours), iter(tiling for _, tiling in gambles)]
    for order in islice(cycle(orders), min(count - len(chosen), len(fresh))):
        tiling = next(tiling for tiling in order if tiling not in chosen)
        chosen[tiling] = problem.ranked[tiling]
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

    def entry(self, problem: Problem) -> str | None:
        return self._table.get(problem.key[0], {}).get(problem.m)

    def incumbent(self, problem: Problem) -> Spec | None:
        """The kernel to beat: this table's, or else that of a table which this one would overrule."""
        tiling = self.entry(problem) or tables.points(problem.layer, problem.floats).get(problem.m)
        spec = parse_tiling(problem.layer, tiling) if tiling else None
        return spec if spec and (problem.floats or not select.takes_floats(spec)) else None

    def update(self, problem: Problem) -> None:
        """An entry gives way only once it has itself been measured: its own journal may be lost."""
        incumbent = self.incumbent(problem)
        if incumbent and incumbent.tiling not in self.journal.times[problem.key]:
            return
        if best := self.journal.best(problem.key):
            self._table.setdefault(problem.key[0], {})[problem.m] = best
        elif incumbent and self.entry(problem):
            del self._table[problem.key[0]][problem.m]  # it failed

    def save(self) -> None:
        tables.write(self._path, self._table, self._card)


def _batches(problems: Sequence[Problem], standings: _Standings) -> Iterator[Batch]:
    """Whichever problems have had the fewest tries go first, so a resumed run stays fair."""
    tried = {problem: set(standings.journal.times[problem.key]) for problem in problems}
    while tried:
        batch: Batch = []
        for problem in sorted(tried, key=lambda problem: len(tried[problem]) // _TURN)[: _BATCH // _TURN]:
            if specs := proposals(problem, tried[problem], standings.incumbent(problem), _TURN):
                tried[problem].update(spec.tiling for spec in specs)
                batch.append((problem, specs))
            else:
                del tried[problem]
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

    def measure(self, problem: Problem, specs: list[Spec], built: dict[Spec, compile_jobs.Result]) -> None:
        if self.over:
            return
        bench, incumbent = self._prepared(problem), self._standings.incumbent(problem)
        try:
            for spec in takewhile(lambda _: not self.over, specs):
                if failure := built[spec].failure:
                    tqdm.write(failure, file=sys.stderr)
                    if spec == incumbent and not all(result.failure for result in built.values()):
                        self._journal.note_failure(problem.key, spec.tiling)  # the compiler itself works
                elif not built[spec].spill_bytes or spec == incumbent:
                    self._time(bench, problem, spec)
        finally:
            self._standings.update(problem)

    def _prepared(self, problem: Problem) -> Bench:
        if self._bench is None or self._bench.layer != problem.layer:
            self._bench = None  # frees the last layer's weights first
            torch.cuda.empty_cache()
            self._bench = Bench(problem.layer)
        self._bench.prepare(problem.m, problem.floats)
        return self._bench

    def _time(self, bench: Bench, problem: Problem, spec: Spec) -> None:
        self._journal.note_attempt(problem.key, spec.tiling)
        try:
            microseconds = bench.microseconds(spec)
        except WrongResultError as error:
            self._journal.note_failure(problem.key, spec.tiling)
            tqdm.write(f"{spec.name} gave a wrong result at M = {problem.m}: {error}", file=sys.stderr)
            self.wrong += 1
        except (CacheMissError, torch.cuda.OutOfMemoryError):
            raise  # not this kernel's doing
        except RuntimeError as error:
            self._journal.note_failure(problem.key, spec.tiling)
            raise DeviceError(
                f"{spec.name} faulted at M = {problem.m}, which ends this process's use of the GPU. "
                f"Run the same command to carry on without it. The fault: {error}"
            ) from error
        else:
            self._journal.note_time(problem.key, spec.tiling, round(microseconds, 2))
            self.measured += 1


def tune(problems: Sequence[Problem], path: Path, seconds: float, jobs: int | None = None) -> int:
    """Extends the table at `path`. Returns an exit status: 1 if any kernel was wrong."""
    start, standings = time.monotonic(), _Standings(path, torch.cuda.get_device_name())
    for problem in problems:
        standings.update(problem)  # the journal may be ahead of the table, or have outlived it
    run, batches = _Run(standings, start + seconds), _batches(problems, standings)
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
                for problem, specs in batch:
                    run.measure(problem, specs, built.result())
                standings.save()
                bar.set_postfix(kernels=run.measured, refresh=False)
                bar.update(round(min(seconds, time.monotonic() - start)) - bar.n)
        except torch.cuda.OutOfMemoryError as error:
            raise DeviceError(f"the GPU has too little free memory to tune these shapes: {error}") from error
        finally:
            compilers.shutdown(wait=False, cancel_futures=True)
            standings.save()
    print(f"{run.measured} kernels measured, {run.wrong} wrong.")
    if untuned := sum(not standings.entry(problem) for problem in set(problems)):
        print(f"{untuned} of {len(set(problems))} entries are still missing: run the same command again.")
    print(f"To use the table: export KGEN_TABLES={shlex.quote(str(path.resolve()))}")
    return int(run.wrong > 0)
