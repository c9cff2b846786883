"""Reading a JSON file as people's editors save it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from kgen.errors import ArgumentError


def read_text(path: Path) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    # A stray byte can only be in a label that kgen ignores, or it fails as a wrong value.
    return data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise not_json(path, error) from error
    if not isinstance(value, dict):
        raise ArgumentError(f"{path} must hold a JSON object; got {type(value).__name__}")
    return value


def not_json(path: Path, error: json.JSONDecodeError) -> ArgumentError:
    return ArgumentError(
        f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
    )
