"""Environment variables that turn something on or off."""

from __future__ import annotations

import os

from kgen.errors import ArgumentError

_OFF, _ON = ("0", "false", "no", "off"), ("1", "true", "yes", "on")


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", *_OFF, *_ON):
        raise ArgumentError(f"{name} must be 0 or 1; got {value!r}")
    return value in _ON if value else default
