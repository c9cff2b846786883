"""Compile many kernels into a cache at once, with ninja running the worker processes.

The cache is the only state: a run that was interrupted resumes because what it finished is found there.
A worker is this module run as a script, on a JSON file that holds its batch.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from kgen.errors import ArgumentError, CompileError, KgenError
from kgen.formats import ceil_div, checked_size
from kgen.jit import cache, entry, nvrtc, sealed
from kgen.jit.program import Program

_LARGEST_BATCH = 16  # enough to hide a worker's start-up, few enough to keep every core busy to the end

# Only numbers are written below this. Kernels travel in the batch files, and paths in the environment.
_RULES = 'rule compile\n  command = "$$KGEN_PYTHON" -m kgen.jit.jobs $in\n'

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
        _check_writable(target.folder)
        pause = 0.1 if sys.stderr.isatty() else 5  # a build log keeps every redrawing
        with tqdm(
            None, "compiling", len(missing), unit="kernel", mininterval=pause, disable=not progress
        ) as bar:
            while missing:  # more than once only if a worker died and left part of its batch untried
                results |= _run_ninja(missing, target, jobs, bar.update)
                missing = [each for each in missing if each not in results]
    return [results[each] for each in programs]


def target_folder(cache_dir: Path | None) -> Path:
    folder = cache_dir or cache.writable_folder()
    if folder is None:
        raise ArgumentError("there is no home folder to keep kernels in: set KGEN_CACHE_DIR")
    return Path(os.path.expanduser(folder)).absolute()


def is_cached(program: Program, folder: Path, driver_version: int | None = None) -> bool:
    return _Target(folder, driver_version).result(program) is not None


def _check_writable(folder: Path) -> None:
    try:
        sealed.make_private(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ArgumentError(f"cannot write to the cache folder {folder}: {error.strerror}") from error


def _ninja() -> str:
    with suppress(ImportError):
        import ninja

        if found := shutil.which("ninja", path=ninja.BIN_DIR):
            return found
    if found := shutil.which("ninja"):
        return found
    raise CompileError("ninja is not installed: pip install ninja")


def _run_ninja(
    programs: list[Program], target: _Target, jobs: int, advance: Callable[[int], object]
) -> dict[Program, Result]:
    count = min(len(programs), jobs * ceil_div(len(programs), jobs * _LARGEST_BATCH))
    batches = [programs[start::count] for start in range(count)]  # dealt out, as neighbours cost alike
    with tempfile.TemporaryDirectory(prefix="kgen-jobs-") as name:
        work = Path(name)
        common = {"folder": str(target.folder), "driver_version": target.driver_version}
        for number, batch in enumerate(batches):
            (work / f"{number}.json").write_text(json.dumps(common | {"programs": list(map(asdict, batch))}))
        edges = (f"build {number}.done: compile {number}.json\n" for number in range(count))
        (work / "build.ninja").write_text(_RULES + "".join(edges))
        output = _watch(work, jobs, advance)
        results: dict[Program, Result] = {}
        for number, batch in enumerate(batches):
            results |= _collect(batch, work / f"{number}.done", target, output)
    return results


def _watch(work: Path, jobs: int, advance: Callable[[int], object]) -> str:
    """Run ninja to its end and return its output. Workers add a byte to `ticks` for each kernel."""
    import_path = os.pathsep.join(map(os.path.abspath, [*sys.path, str(Path(__file__).parents[2])]))
    environment = os.environ | {"KGEN_PYTHON": sys.executable, "PYTHONPATH": import_path}
    command = [_ninja(), "-j", str(jobs), "-k", "0"]
    with open(work / "ticks", "ab+") as ticks, open(work / "output", "w") as output:
        ninja = subprocess.Popen(command, cwd=work, env=environment, stdout=output, stderr=output)
        try:
            while ninja.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    ninja.wait(0.2)
                advance(len(ticks.read()))
        finally:
            ninja.terminate()  # it stops its workers too
            ninja.wait()
    return (work / "output").read_text(errors="replace")


def _collect(batch: list[Program], report: Path, target: _Target, output: str) -> dict[Program, Result]:
    """The results of one batch, up to and including the kernel that its worker died on."""
    lines = report.read_text().split("\n")[:-1] if report.exists() else []
    failures = [*map(json.loads, lines), None]
    results = {}
    for program, failure in zip(batch, failures):
        if built := target.result(program):
            _log.info("compiled %s for %s", program.name, program.arch)
        died = f"the compiler stopped on {program.name} for {program.arch}:\n{output}"
        results[program] = built or Result(program, failure or died)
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


def _work(batch_file: Path) -> None:
    batch = json.loads(batch_file.read_text())
    target = _Target(Path(batch["folder"]), batch["driver_version"])
    with open(batch_file.with_suffix(".done"), "w") as report, open("ticks", "ab", buffering=0) as ticks:
        for fields in batch["programs"]:
            print(json.dumps(_build(Program(**fields), target)), file=report, flush=True)
            ticks.write(b".")


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
