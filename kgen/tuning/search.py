"""Decides what to measure next, keeps the compilers ahead of the GPU, and writes the table."""

from __future__ import annotations

import random
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import torch
from tqdm import tqdm

from kgen import jobs as compile_jobs
from kgen import space
from kgen.layer import Layer
from kgen.render import render
from kgen.runtime import select, tables
from kgen.runtime.devices import required_gpu
from kgen.spec import Spec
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
    fusable = any(map(select.takes_floats, space.candidates(layer, m)))
    return [Problem(layer, m, floats) for floats in (False, True)[: 1 + fusable]]


def proposals(problem: Problem, tried: set[str], best: str | None, count: int) -> list[Spec]:
    """In turn: the cost model's next favourite, a neighbour of the best so far, and a gamble."""
    fresh = [tiling for tiling in problem.ranked if tiling not in tried]
    words = set(best.split()) if best else set()
    neighbours = sorted(fresh, key=lambda tiling: len(words - set(tiling.split())))
    chance = random.Random(len(tried))
    gambles = sorted(enumerate(fresh), key=lambda ranked: (ranked[0] + 5) * chance.random())
    orders = [iter(fresh), iter(neighbours), iter(tiling for _, tiling in gambles)]
    chosen: dict[str, Spec] = {}
    for order in islice(cycle(orders), min(count, len(fresh))):
        tiling = next(tiling for tiling in order if tiling not in chosen)
        chosen[tiling] = problem.ranked[tiling]
    return list(chosen.values())


def _batches(problems: Sequence[Problem], journal: Journal, table: tables.Table) -> Iterator[Batch]:
    """Whichever problems have had the fewest tries go first, so a resumed run stays fair."""
    tried = {problem: set(journal.times[problem.key]) for problem in problems}
    while tried:
        batch: Batch = []
        for problem in sorted(tried, key=lambda problem: len(tried[problem]) // _TURN)[: _BATCH // _TURN]:
            best = table.get(problem.key[0], {}).get(problem.m)
            if specs := proposals(problem, tried[problem], best, _TURN):
                tried[problem].update(spec.tiling for spec in specs)
                batch.append((problem, specs))
            else:
                del tried[problem]
        yield batch


def _compiled(batch: Batch, jobs: int | None, driver_version: int) -> Batch:
    """The batch without the kernels that spill. Those that failed to compile are reported."""
    specs = [spec for _, specs in batch for spec in specs]
    results = compile_jobs.compile_all(
        map(render, specs), jobs=jobs, driver_version=driver_version, progress=False
    )
    for result in results:
        if result.failure:
            tqdm.write(result.failure, file=sys.stderr)
    usable = {
        spec
        for spec, result in zip(specs, results, strict=True)
        if not (result.failure or result.spill_bytes)
    }
    return [(problem, [spec for spec in specs if spec in usable]) for problem, specs in batch]


class _Run:
    def __init__(self, journal: Journal, deadline: float) -> None:
        self._journal, self._deadline = journal, deadline
        self._bench: Bench | None = None
        self.measured = self.wrong = 0

    def measure(self, problem: Problem, specs: list[Spec]) -> None:
        if time.monotonic() > self._deadline:
            return
        if self._bench is None or self._bench.layer != problem.layer:
            self._bench = None  # frees the last layer's weights first
            torch.cuda.empty_cache()
            self._bench = Bench(problem.layer)
        self._bench.prepare(problem.m, problem.floats)
        for spec in specs:
            self._journal.note(problem.key, spec.tiling, None)
            try:
                self._journal.note(problem.key, spec.tiling, round(self._bench.microseconds(spec), 2))
                self.measured += 1
            except WrongResultError as error:
                tqdm.write(f"{spec.name} gave a wrong result at M = {problem.m}: {error}", file=sys.stderr)
                self.wrong += 1


def tune(problems: Sequence[Problem], path: Path, seconds: float, jobs: int | None = None) -> int:
    """Extends the table at `path`. Returns an exit status: 1 if any kernel was wrong."""
    start, card = time.monotonic(), torch.cuda.get_device_name()
    table = tables.read(path) if path.exists() else {}
    journal = Journal(path.with_name(path.name + ".journal"), card)
    run, batches = _Run(journal, start + seconds), _batches(problems, journal, table)
    driver_version = required_gpu("cuda").driver_version
    ahead: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(2) as compilers, tqdm(total=round(seconds), unit="s", desc="tuning") as bar:
        while time.monotonic() < start + seconds:
            for batch in islice(batches, 3 - len(ahead)):
                ahead.append(compilers.submit(_compiled, batch, jobs, driver_version))
            if not ahead:
                break
            for problem, specs in ahead.popleft().result():
                run.measure(problem, specs)
                if best := journal.best(problem.key):
                    table.setdefault(problem.key[0], {})[problem.m] = best
            tables.write(path, table, card)
            bar.set_postfix(kernels=run.measured, refresh=False)
            bar.update(round(min(seconds, time.monotonic() - start)) - bar.n)
        compilers.shutdown(cancel_futures=True)
    print(f"{run.measured} kernels measured, {run.wrong} wrong.")
    print(f"To use the table: export KGEN_TABLES={path.resolve()}")
    return int(run.wrong > 0)
