"""Tuning tables: the tilings that measured fastest, by layer and token count."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from kgen.common.jsonfile import read_object
from kgen.errors import ArgumentError
from kgen.formats import MAX_M
from kgen.kernels.problem import Layer

VERSION = 1
SHIPPED = Path(__file__).with_name("data")

Table = dict[str, dict[int, str]]  # a layer's key -> M -> tiling


def key_of(layer: Layer, floats: bool) -> str:
    """Element types are left out: they do not change which tiling is best."""
    loader = [] if layer.storage == "packed" else [layer.storage]
    return " ".join([layer.arch, layer.label, *loader, *(["floats"] if floats else [])])


def read(path: Path) -> Table:
    content = read_object(path)
    if content.get("version") != VERSION:
        raise ArgumentError(
            f"{path} must be a tuning table of version {VERSION}; got {content.get('version')!r}"
        )
    layers = content.get("layers")
    if not isinstance(layers, dict):
        raise ArgumentError(f'"layers" in {path} must map each layer to token counts and their tilings')
    return {key: _checked_points(f'"{key}" in {path}', points) for key, points in layers.items()}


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
    layers = {key: dict(sorted(points.items())) for key, points in sorted(table.items())}
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps({"version": VERSION, "card": card, "layers": layers}, indent=1) + "\n")
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error


def user_paths() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get("KGEN_TABLES", "").split(os.pathsep)))


@cache
def _tables(paths: tuple[str, ...]) -> list[Table]:
    """Each overrules those before it."""
    try:
        own = [read(Path(os.path.expanduser(path))) for path in reversed(paths)]
    except ArgumentError as error:
        raise ArgumentError(f"KGEN_TABLES: {error}") from None
    return [*map(read, sorted(SHIPPED.glob("*.json"))), *own]


def points(layer: Layer, floats: bool) -> Mapping[int, str]:
    """What the tables know of a layer. The user's come before the shipped ones."""
    alike = replace(layer, storage="packed") if layer.storage == "rows" else layer
    keys = key_of(alike, False), key_of(layer, False), key_of(layer, floats)
    known = (table.get(key, {}) for table in _tables(user_paths()) for key in keys)
    return {m: tiling for each in known for m, tiling in each.items()}
