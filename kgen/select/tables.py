"""Tuning tables: the tilings that measured fastest, by problem and token count."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from math import log2
from pathlib import Path
from typing import NamedTuple

from kgen.common.jsonfile import read_object
from kgen.common.sizes import MAX_M
from kgen.errors import ArgumentError
from kgen.formats import Format, WeightFormat, weight_format
from kgen.formats.registry import SCHEMES
from kgen.kernels.problem import Problem
from kgen.kernels.routing import experts_used

VERSION = 1
SHIPPED = Path(__file__).with_name("data")
_SIZE = r"[1-9]\d{0,8}"
_KEY = re.compile(
    rf"(?P<arch>\w+) (?P<scheme>[^\W_]+)\w*_((?P<e>{_SIZE})x)?(?P<n>{_SIZE})x(?P<k>{_SIZE})( floats)?"
)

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
    """What the tables know of a problem, or of a like format at its shape. The user's come first."""
    weights = problem.weights
    keys = [
        key_of(each, kind, storage)
        for each in (replace(problem, weights=weight_format(weights.tuned_like)), problem)
        for storage, kind in product((*weights.tuned_as, weights.storage), (False, floats))
    ]
    known = (table.get(key, {}) for table in _tables(user_paths()) for key in keys)
    return {m: tiling for each in known for m, tiling in each.items()}


class Winner(NamedTuple):
    scheme: str
    sizes: tuple[float, float, float]  # see `_sizes`
    tiling: str


def _sizes(experts: int, n: int, k: int, m: int) -> tuple[float, float, float]:
    """Logarithms of the weight rows that are read, of K, and of the tokens that meet each row."""
    used = experts_used(experts, m) if experts else 1
    return log2(n * used), log2(k), log2(m / used)


def nearest(problem: Problem, m: int) -> list[tuple[float, str]]:
    """The distances and tilings of what won where weights and tokens were as wide, nearest first."""
    own, weights = _sizes(problem.experts, problem.n, problem.k, m), problem.weights

    def distance(winner: Winner) -> float:
        gaps = (weight * abs(a - b) for weight, a, b in zip((2, 1, 2), own, winner.sizes))
        return sum(gaps) + (winner.scheme != weights.name)

    kind = problem.arch, weights.bits, problem.activations.operand_bytes, bool(problem.experts)
    return sorted((distance(winner), winner.tiling) for winner in _winners().get(kind, ()))


@cache
def _winners() -> dict[Hashable, list[Winner]]:
    """Of the shipped tables alone, so that a user's table changes no kernel of a layer that it lacks.

    A gated or batch-invariant problem's winner had too few rivals to count, and `_KEY` passes over it.
    """
    winners: dict[Hashable, list[Winner]] = defaultdict(list)
    for key, known in (entry for table in _tables(()) for entry in table.items()):
        if (found := _KEY.fullmatch(key)) and found["scheme"] in SCHEMES:
            weights = weight_format(Format(found["scheme"]))
            shape = int(found["e"] or 0), int(found["n"]), int(found["k"])
            kind = found["arch"], weights.bits, weights.activations.operand_bytes, bool(found["e"])
            winners[kind] += [Winner(weights.name, _sizes(*shape, m), tiling) for m, tiling in known.items()]
    return winners
