"""The cost model's picks, kept in the cache: ranking candidates takes longer than loading a kernel.

The body of a problem's sealed file is `{"key": ..., "tilings": {"<M>": [<tiling>, ...], ...}}`.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from kgen.jit import sealed
from kgen.kernels.problem import Problem

NAME = re.compile(r"[0-9a-f]{40}\.picks")

Tilings = dict[int, list[str]]  # by token count

_PACKAGE = Path(__file__).parents[1]


@cache
def _release() -> str:
    """Covers all of kgen's code, so that no list of the modules that sway a pick can fall behind."""
    files = sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.glob("select/data/*.json")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files if path.is_file())).hexdigest()


def key_of(problem: Problem, floats: bool, tuned: Mapping[int, str]) -> str:
    return sealed.key_of(_release(), repr(problem), floats, sorted(tuned.items()))


def read(path: Path) -> Tilings | None:
    """None if the file is damaged. Raises OSError where it cannot be read."""
    body = sealed.read(path)
    if body is None or (fields := json.loads(body))["key"] != path.stem:
        return None
    return {int(m): tilings for m, tilings in fields["tilings"].items()}


def find(key: str, folders: Sequence[Path]) -> Tilings:
    found: Tilings = {}
    for folder in folders:
        with suppress(OSError):
            found |= read(folder / f"{key}.picks") or {}
    return found


def keep(folder: Path, key: str, tilings: Tilings) -> None:
    """Add to what the folder holds. A lost race or a full disk only means ranking again."""
    held = find(key, [folder])
    if (merged := {**held, **tilings}) != held:
        body = json.dumps({"key": key, "tilings": dict(sorted(merged.items()))})
        with suppress(OSError):
            sealed.write(folder / f"{key}.picks", body.encode())
