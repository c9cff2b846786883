"""List, verify or prune the kernel cache."""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from kgen.errors import ArgumentError
from kgen.jit import cache, entry, sealed
from kgen.select import picks

_DAY = 86400
_ABANDONED_SECONDS = 3600  # a younger lock or draft may belong to a build that is still running

_Content = TypeVar("_Content")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", choices=("list", "verify", "prune"))
    parser.add_argument("--cache-dir", type=Path, help="this folder instead of those that kgen uses")
    parser.add_argument(
        "--older-than", type=float, metavar="DAYS", help="prune also removes kernels built this long ago"
    )


def run(args: argparse.Namespace) -> int:
    if args.older_than is not None and (args.action != "prune" or not args.older_than >= 0):
        raise ArgumentError("--older-than goes with prune, and takes a number of days from 0 up")
    named = args.cache_dir and args.cache_dir.expanduser()
    if named and not named.is_dir():
        raise ArgumentError(f"--cache-dir must be a folder; got {named}")
    if args.action == "prune":
        return _prune(named or cache.writable_folder(), args.older_than)
    sound = size = damaged = 0
    for folder in [named] if named else cache.folders():
        print(f"{folder}:")
        lines = []
        for path, found in _contents(folder):
            if found is None:
                damaged += 1
                lines.append(f"  damaged  {path.name}")
            if not isinstance(found, entry.Entry):
                continue
            sound, size = sound + 1, size + path.stat().st_size
            if args.action == "list":
                major, minor = found.compiled.version
                lines.append(f"  {found.arch:7}  NVRTC {major}.{minor}  {found.key[:12]}  {found.name}")
        for line in sorted(lines, key=lambda line: line.split()[-1]):
            print(line)
    print(f"{sound} kernels, {size / 1e6:.1f} MB, {damaged} damaged")
    if damaged:
        print("A damaged file is rebuilt on its next use; `python -m kgen cache prune` removes it now.")
    return int(args.action == "verify" and damaged > 0)


def entries(folder: Path) -> Iterator[tuple[Path, entry.Entry | None]]:
    """Each kernel in the folder, with None for a damaged one."""
    return _files(folder, entry.ENTRY_NAME, entry.read)


def _contents(folder: Path) -> Iterator[tuple[Path, object]]:
    yield from entries(folder)
    yield from _files(folder, picks.NAME, picks.read)


def _files(
    folder: Path, name: re.Pattern[str], read: Callable[[Path], _Content]
) -> Iterator[tuple[Path, _Content]]:
    for path in sorted(folder.iterdir()) if folder.exists() else ():
        if name.fullmatch(path.name):
            with suppress(FileNotFoundError):  # pruned meanwhile
                yield path, read(path)


def _prune(folder: Path | None, days: float | None) -> int:
    """Only files that kgen itself names are ever removed, whatever else the folder holds."""
    doomed = []
    if folder and folder.exists():
        limit = float("inf") if days is None else days * _DAY
        doomed += [path for path, found in _contents(folder) if found is None or _age(path) >= limit]
        leftovers = (path for path in folder.iterdir() if sealed.LEFTOVER_NAME.fullmatch(path.name))
        doomed += [path for path in leftovers if _age(path) >= _ABANDONED_SECONDS]
    for path in doomed:
        path.unlink(missing_ok=True)
    print(f"removed {len(doomed)} files from {folder or 'no folder'}")
    return 0


def _age(path: Path) -> float:
    try:
        return max(0.0, time.time() - path.stat().st_mtime)
    except FileNotFoundError:
        return 0.0
