"""A file of the cache: written all at once, and believed only if its checksum holds.

The first line is `kgen-cache <version> <SHA-256 of all that follows this line>`.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

VERSION = 1  # a new format takes a new file suffix too, so that releases can share a folder

LEFTOVER_NAME = re.compile(r"[0-9a-f]{40}\.(lock|[0-9a-f]{16}\.tmp)")


def key_of(*content: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, *content]).encode()).hexdigest()[:40]


def _first_line(body: bytes) -> bytes:
    return f"kgen-cache {VERSION} {hashlib.sha256(body).hexdigest()}".encode()


def read(path: Path) -> bytes | None:
    """The body, or None if the file is damaged. Raises OSError where it cannot be read."""
    first_line, _, body = path.read_bytes().partition(b"\n")
    return body if first_line == _first_line(body) else None


def write(path: Path, body: bytes) -> None:
    """Readers see the whole file or none. There is no fsync: the checksum catches a torn one."""
    make_private(path.parent)
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
            file.write(_first_line(body) + b"\n" + body)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def make_private(folder: Path) -> None:
    """Create what is missing of `folder` for this user alone: whoever can write a cubin can run code."""
    for level in (*reversed(folder.parents), folder):
        if not level.is_dir():
            level.mkdir(mode=0o700, exist_ok=True)
