"""Tuning tables: the tilings that measured fastest, by layer and token count."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from kgen.errors import ArgumentError
from kgen.jsonfile import read_object
from kgen.layer import Layer

VERSION = 1
SHIPPED = Path(__file__).parent.parent / "tables"

Table = dict[str, dict[int, str]]  # a layer's key -> M -> tiling


def key_of(layer: Layer, floats: bool) -> str:
    """Element types are left out: they do not change which tiling is best."""
    loader = [] if layer.storage in ("packed", "rows") else [layer.storage]
    return " ".join([layer.arch, layer.label, *loader, *(["floats"] if floats else [])])


def read(path: Path) -> Table:
    content = read_object(path)
    if content.get("version") != VERSION:
        raise ArgumentError(
            f"{path} must be a tuning table of version {VERSION}; got {content.get('version')!r}"
        )
    try:
        table = {
            key: {int(m): text for m, text in points.items()} for key, points in content["layers"].items()
        }
        if all(m > 0 and isinstance(text, str) for points in table.values() for m, text in points.items()):
            return table
    except (AttributeError, KeyError, ValueError):
        pass
    raise ArgumentError(f'"layers" in {path} must map each layer to token counts and their tilings')


def write(path: Path, table: Table, card: str) -> None:
    layers = {key: dict(sorted(points.items())) for key, points in sorted(table.items())}
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps({"version": VERSION, "card": card, "layers": layers}, indent=1) + "\n")
    draft.replace(path)


def user_paths() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get("KGEN_TABLES", "").split(os.pathsep)))


@cache
def _merged(paths: tuple[str, ...]) -> Table:
    merged: Table = {}
    for path in [*sorted(SHIPPED.glob("*.json")), *map(Path, reversed(paths))]:
        for key, points in read(path).items():
            merged.setdefault(key, {}).update(points)
    return merged


def points(layer: Layer, floats: bool) -> Mapping[int, str]:
    """What the tables know of a layer. The user's come before the shipped ones."""
    table = _merged(user_paths())
    return table.get(key_of(layer, False), {}) | (table.get(key_of(layer, True), {}) if floats else {})
