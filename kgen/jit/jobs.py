"""Compile many kernels into a cache at once, in worker processes: NVRTC's threads wait for one another.

The cache is the only state: a run that was interrupted resumes because what it finished is found there.
A worker is this module run as a script, so it imports neither torch nor the caller's main module.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import asdict, dataclass
from pathlib import Path

from kgen.common.sizes import ceil_div, checked_size
from kgen.errors import ArgumentError, KgenError
from kgen.jit import cache, entry, nvrtc, sealed
from kgen.jit.program import Program

_LARGEST_BATCH = 16  # enough to hide a worker's start-up, few enough to keep every core busy to the end
_REPORT = "failure: "  # starts a worker's line for each kernel. A site's start-up code may print too

_log = logging.getLogger("kgen")


@dataclass(frozen=True)
class Result:
    program: Program
    failure: str | None = None  # why there is no cubin; it names the kernel
    was_cached: bool = False
    registers: int = 0
    spill_bytes: int = 0


@dataclass(frozen=True)
class _Target:
    folder: Path
    driver_version: int | None

    def result(self, program: Program, was_cached: bool = False) -> Result | None:
        found = cache.find(entry.key_of(program), nvrtc.usable_majors(self.driver_version), [self.folder])
        if found is None:
            return None
        return Result(program, None, was_cached, found.registers, found.spill_bytes)


def compile_all(
    programs: Iterable[Program],
    *,
    cache_dir: Path | None = None,
    jobs: int | None = None,
    driver_version: int | None = None,
    progress: bool = True,
) -> list[Result]:
    """One result for each program, in order. A kernel that fails does not stop the others.

    Read-only caches are not consulted, so the folder ends up complete in itself, and KGEN_NO_COMPILE
    does not apply.
    """
    from tqdm import tqdm

    programs = list(programs)
    target = _Target(target_folder(cache_dir), driver_version)
    jobs = len(os.sched_getaffinity(0)) if jobs is None else checked_size("jobs", jobs, 1, 4096)
    distinct = dict.fromkeys(programs)
    results = {each: found for each in distinct if (found := target.result(each, was_cached=True))}
    if missing := [each for each in distinct if each not in results]:
        check_writable(target.folder)
        pause = 0.1 if sys.stderr.isatty() else 5  # a build log keeps every redrawing
        with tqdm(
            None, "compiling", len(missing), unit="kernel", mininterval=pause, disable=not progress
        ) as bar:
            while missing:  # more than once only if a worker died and left part of its batch untried
                results |= _run_workers(missing, target, jobs, bar.update)
                missing = [each for each in missing if each not in results]
    return [results[each] for each in programs]


def target_folder(cache_dir: Path | None) -> Path:
    folder = cache_dir or cache.writable_folder()
    if folder is None:
        raise ArgumentError("there is no home folder to keep kernels in: set KGEN_CACHE_DIR")
    return Path(os.path.expanduser(folder)).absolute()


def is_cached(program: Program, folder: Path, driver_version: int | None = None) -> bool:
    return _Target(folder, driver_version).result(program) is not None


def check_writable(folder: Path) -> None:
    try:
        sealed.make_private(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ArgumentError(f"cannot write to the cache folder {folder}: {error.strerror}") from error


def _run_workers(
    programs: list[Program], target: _Target, jobs: int, advance: Callable[[int], object]
) -> dict[Program, Result]:
    count = min(len(programs), jobs * ceil_div(len(programs), jobs * _LARGEST_BATCH))
    batches = [programs[start::count] for start in range(count)]  # dealt out, as neighbours cost alike
    workers: list[subprocess.Popen[str]] = []
    pool = futures.ThreadPoolExecutor(jobs)
    try:
        done = pool.map(lambda batch: _run_batch(batch, target, workers, advance), batches)
        return {result.program: result for results in done for result in results}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()


def _run_batch(
    batch: list[Program],
    target: _Target,
    workers: list[subprocess.Popen[str]],
    advance: Callable[[int], object],
) -> list[Result]:
    """Up to and including the kernel that the worker dies on, if it does."""
    import_path = os.pathsep.join(map(os.path.abspath, [*sys.path, str(Path(__file__).parents[2])]))
    request = [str(target.folder), target.driver_version, list(map(asdict, batch))]
    results: list[Result] = []
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+", errors="replace") as errors:
        json.dump(request, given)
        given.seek(0)
        command, environment = [sys.executable, "-m", __name__], os.environ | {"PYTHONPATH": import_path}
        with subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=errors, env=environment, text=True
        ) as worker:
            workers.append(worker)
            reports = (line.removeprefix(_REPORT) for line in worker.stdout or () if line.startswith(_REPORT))
            for program in batch:
                report = next(reports, None)
                advance(1)
                if built := target.result(program):
                    _log.info("compiled %s for %s", program.name, program.arch)
                elif report is None:
                    errors.seek(0)
                    died = f"the compiler stopped on {program.name} for {program.arch}:\n{errors.read()}"
                    return [*results, Result(program, died)]
                lost = f"{program.name} was compiled, but is no longer in {target.folder}"
                results.append(built or Result(program, json.loads(report or "null") or lost))
    return results


def _build(program: Program, target: _Target) -> str | None:
    """Put one kernel in the cache, or say why not."""
    key = entry.key_of(program)
    try:
        with cache.turn_to_compile(target.folder, key):
            if target.result(program) is None:
                compiled = nvrtc.compile_program(program, target.driver_version)
                built = entry.Entry(key, program.name, program.arch, program.source, compiled)
                entry.write(target.folder, built)
    except (KgenError, OSError) as error:
        return str(error) if program.name in str(error) else f"could not build {program.name}: {error}"
    return None


def _work() -> None:
    folder, driver_version, programs = json.load(sys.stdin)
    for fields in programs:
        failure = _build(Program(**fields), _Target(Path(folder), driver_version))
        print(_REPORT + json.dumps(failure), flush=True)


if __name__ == "__main__":
    _work()
