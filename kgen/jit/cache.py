"""Compiled kernels on disk, found by content. Whatever goes wrong with the disk costs only time."""

from __future__ import annotations

import fcntl
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from kgen.common.environment import switch
from kgen.errors import CacheMissError
from kgen.jit import entry, nvrtc, sealed
from kgen.jit.nvrtc import Compiled
from kgen.jit.program import Program

_PATIENCE_SECONDS = 15.0  # a kernel compiles in about one, so a holder this slow is stuck

_log = logging.getLogger("kgen")
_unsaved: dict[tuple[str, int], Compiled] = {}  # by key and NVRTC major: what no folder would take
_warned: set[str] = set()


def writable_folder() -> Path | None:
    """Where new kernels go. None for a user who has no home folder and named no other."""
    if named := os.environ.get("KGEN_CACHE_DIR"):
        return Path(os.path.expanduser(named)).absolute()
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "kgen")
    return None


def readonly_folders() -> list[Path]:
    named = os.environ.get("KGEN_READONLY_CACHES", "").split(os.pathsep)
    return [Path(os.path.expanduser(folder)).absolute() for folder in named if folder]


def folders() -> list[Path]:
    """Every folder that is searched, in order."""
    return [folder for folder in (writable_folder(), *readonly_folders()) if folder]


def compiling_allowed() -> bool:
    return not switch("KGEN_NO_COMPILE", False)


def cubin(program: Program, driver_version: int | None = None) -> bytes:
    """The newest cubin of `program` that the driver can load, compiled now if no cache has one."""
    key, majors = entry.key_of(program), nvrtc.usable_majors(driver_version)
    if found := find(key, majors, folders()):
        return found.cubin
    for major in majors:
        if (key, major) in _unsaved:
            return _unsaved[key, major].cubin
    if not compiling_allowed():
        raise CacheMissError(_describe_miss(program, key, majors))
    folder = writable_folder()
    with turn_to_compile(folder, key):
        # Whoever held the lock has probably just built it.
        if found := find(key, majors, folders()):
            return found.cubin
        compiled = nvrtc.compile_program(program, driver_version)
        _keep(folder, entry.Entry(key, program.name, program.arch, program.source, compiled))
    return compiled.cubin


def compile_ahead(programs: Sequence[Program], driver_version: int | None = None) -> None:
    """Compile side by side what `cubin` would compile in turn. Any failure is left for `cubin` to report."""
    if len(programs) < 2 or not compiling_allowed():
        return
    majors = nvrtc.usable_majors(driver_version)
    missing = [program for program in programs if not _listed(entry.key_of(program), majors)]
    if len(missing) > 1:
        # Once the main thread has ended, pools can be neither imported nor used.
        with suppress(RuntimeError), futures.ThreadPoolExecutor(len(missing)) as pool:
            for program in missing:
                pool.submit(cubin, program, driver_version)


def _listed(key: str, majors: Sequence[int]) -> bool:
    """Opens nothing, so that a hit is read and checksummed only once, by `cubin`."""
    return any(os.path.exists(entry.path_of(folder, key, major)) for major in majors for folder in folders())


def find(key: str, majors: Sequence[int], searched: Sequence[Path]) -> Compiled | None:
    """The first sound entry, trying each NVRTC version in turn. Writes nothing, not even a lock."""
    for path in (entry.path_of(folder, key, major) for major in majors for folder in searched):
        try:
            found = entry.read(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            _warn_once(f"cannot read the kernel cache {path.parent}: {error.strerror}")
            continue
        if found:
            return found.compiled
        _warn_once(f"ignoring the damaged cache entry {path}")
    return None


@contextmanager
def turn_to_compile(folder: Path | None, key: str) -> Iterator[None]:
    """Wait a while for anyone who is compiling the same kernel. This saves work; nothing relies on it."""
    with ExitStack() as held:
        if folder:
            path = folder / f"{key}.lock"
            with suppress(OSError):  # a timeout is one too
                sealed.make_private(folder)
                file = held.enter_context(open(path, "ab"))
                _lock(file)
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may keep the file open
                held.callback(_remove, path)
        yield


def _lock(file: IO[bytes]) -> None:
    """Not through filelock, which imports threads and locks that forks and shutdown trip over."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    raise TimeoutError


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _keep(folder: Path | None, built: entry.Entry) -> None:
    problem = "there is no home folder"
    if folder:
        try:
            return entry.write(folder, built)
        except OSError as error:
            problem = f"cannot write to {folder}: {error.strerror}"
    _unsaved[built.key, built.compiled.version[0]] = built.compiled
    _warn_once(f"{problem}. Kernels stay in memory; set KGEN_CACHE_DIR to a writable folder to keep them")


def _describe_miss(program: Program, key: str, majors: Sequence[int]) -> str:
    where = ", ".join(map(str, folders())) or "any cache"
    message = f"{program.name} for {program.arch} is not in {where}, and KGEN_NO_COMPILE is set"
    if other := find(key, [major for major in nvrtc.MAJORS if major not in majors], folders()):
        message += (
            f". The entry from NVRTC {other.version[0]} is ruled out by the driver or by KGEN_NVRTC:"
            f" prebuild with KGEN_NVRTC={majors[0]}"
        )
    return message


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        _log.warning("kgen: %s", message)
