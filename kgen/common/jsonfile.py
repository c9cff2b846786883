"""Reading JSON as people's editors save it, within limits that no real file comes near."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kgen.errors import ArgumentError

MAX_DEPTH = 100
MAX_DIGITS = 100


def read_text(path: Path) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    # A stray byte can only be in a label that kgen ignores, or it fails as a wrong value.
    return data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")


def read_object(path: Path) -> dict[str, Any]:
    value = parse(read_text(path), path)
    if not isinstance(value, dict):
        raise ArgumentError(f"{path} must hold a JSON object; got {type(value).__name__}")
    return value


def parse(text: str, source: object) -> Any:
    """`source` is what an error names."""
    with _reporting(source):
        return _shallow(_DECODER.decode(text))


def parse_next(text: str, start: int, source: object) -> tuple[Any, int]:
    """The value at `start`, and where it ends."""
    with _reporting(source):
        value, end = _DECODER.raw_decode(text, start)
        return _shallow(value), end


@contextmanager
def _reporting(source: object) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ArgumentError(
            f"{source} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from error
    except RecursionError:
        raise ArgumentError(f"{source} must nest at most {MAX_DEPTH} levels deep; got more") from None
    except OverflowError:
        raise ArgumentError(f"{source} must have integers of at most {MAX_DIGITS} digits; got more") from None


def _integer(digits: str) -> int:
    if len(digits.lstrip("-")) > MAX_DIGITS:
        raise OverflowError
    return int(digits)


_DECODER = json.JSONDecoder(parse_int=_integer)


def _shallow(value: Any) -> Any:
    """What only just parses would overflow the stack later, in whatever prints or copies it."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return value
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    raise RecursionError
