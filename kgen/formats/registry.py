"""The weight formats that this process knows, by scheme."""

from __future__ import annotations

from functools import cache
from typing import Any

from kgen.errors import ArgumentError

ENTRY_POINTS = "kgen.formats"

SCHEMES: dict[str, Any] = {}  # each a subclass of WeightFormat


def known_schemes() -> list[str]:
    """kgen's own, those registered so far, and those that installed packages announce."""
    return list(dict.fromkeys([*SCHEMES, *_announced()]))


def class_of(scheme: str) -> Any:
    if scheme not in SCHEMES and scheme in _announced():
        _announced()[scheme].load()  # its module calls register_format
    if scheme not in SCHEMES:
        raise ArgumentError(
            f"scheme must be one of {', '.join(known_schemes())}; got {scheme!r}. "
            "If another package defines it, install that package or call kgen.register_format"
        )
    return SCHEMES[scheme]


@cache
def _announced() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and kgen's own schemes have no use for it

    return {each.name: each for each in entry_points(group=ENTRY_POINTS)}
