"""Tuning tables: the tilings that measured fastest, by problem and token count."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from kgen.common.jsonfile import read_object
from kgen.common.sizes import MAX_M
from kgen.errors import ArgumentError
from kgen.formats import WeightFormat
from kgen.kernels.problem import Problem

VERSION = 1
SHIPPED = Path(__file__).with_name("data")

Table = dict[str, dict[int, str]]  # a problem's key -> M -> tiling


def key_of(problem: Problem, floats: bool, storage: str | None = None) -> str:
    """Element types are left out: they do not change which tiling is best."""
    storage = storage or problem.weights.storage
    loader = [] if storage == WeightFormat.storage else [storage]
    return " ".join([problem.arch, problem.label, *loader, *(["floats"] if floats else [])])


def read(path: Path) -> Table:
    content = read_object(path)
    if content.get("version") != VERSION:
        raise ArgumentError(
            f"{path} must be a tuning table of version {VERSION}; got {content.get('version')!r}"
        )
    problems = content.get("layers")
    if not isinstance(problems, dict):
        raise ArgumentError(f'"layers" in {path} must map each layer to token counts and their tilings')
    return {key: _checked_points(f'"{key}" in {path}', points) for key, points in problems.items()}


def _checked_points(name: str, points: object) -> dict[int, str]:
    if not isinstance(points, dict):
        raise ArgumentError(f"{name} must map token counts to tilings; got {points!r:.60}")
    for m, tiling in points.items():
        if not (re.fullmatch(r"\s*[0-9]{1,9}\s*", m) and 1 <= int(m) <= MAX_M and isinstance(tiling, str)):
            raise ArgumentError(
                f"{name} must map token counts, from 1 to {MAX_M}, to tilings; got {m!r:.60}: {tiling!r:.60}"
            )
    return {int(m): tiling for m, tiling in points.items()}


def write(path: Path, table: Table, card: str) -> None:
    problems = {key: dict(sorted(points.items())) for key, points in sorted(table.items())}
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps({"version": VERSION, "card": card, "layers": problems}, indent=1) + "\n")
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error


_adopted: list[str] = []  # the latest first


def adopt(path: Path) -> None:
    """Use this table as it is now, after those in KGEN_TABLES."""
    read(path)  # so that a bad one is never listed
    _adopted.insert(0, str(path))  # even if it is listed: what is memoized by `user_paths` must start afresh
    _tables(user_paths())


def user_paths() -> tuple[str, ...]:
    return (*filter(None, os.environ.get("KGEN_TABLES", "").split(os.pathsep)), *_adopted)


@cache
def _tables(paths: tuple[str, ...]) -> list[Table]:
    """Each overrules those before it."""
    try:
        own = [read(Path(os.path.expanduser(path))) for path in reversed(dict.fromkeys(paths))]
    except ArgumentError as error:
        raise ArgumentError(f"KGEN_TABLES: {error}") from None
    return [*map(read, sorted(SHIPPED.glob("sm_*.json"))), *own]


def points(problem: Problem, floats: bool) -> Mapping[int, str]:
    """What the tables know of a problem. The user's come before the shipped ones."""
    alike = [key_of(problem, False, storage) for storage in problem.weights.tuned_as]
    keys = *alike, key_of(problem, False), key_of(problem, floats)
    known = (table.get(key, {}) for table in _tables(user_paths()) for key in keys)
    return {m: tiling for each in known for m, tiling in each.items()}
