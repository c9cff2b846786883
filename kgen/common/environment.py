"""Environment variables that turn something on or off."""

from __future__ import annotations

import os

from kgen.errors import ArgumentError, ArgumentTypeError

BATCH_INVARIANT = "KGEN_BATCH_INVARIANT"

_OFF, _ON = ("0", "false", "no", "off"), ("1", "true", "yes", "on")


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", *_OFF, *_ON):
        raise ArgumentError(f"{name} must be 0 or 1; got {value!r}")
    return value in _ON if value else default


def wants_invariance(batch_invariant: object = None) -> bool:
    """What a caller asked for, or for None the environment's default."""
    if batch_invariant is None:
        return switch(BATCH_INVARIANT, False)
    if not isinstance(batch_invariant, bool):
        raise ArgumentTypeError(f"batch_invariant must be True, False or None; got {batch_invariant!r}")
    return batch_invariant
