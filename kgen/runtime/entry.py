"""One compiled kernel as one file: its name, its checksum, and writing it all at once.

The file is two lines of text and then the binary:

    kgen-cache <version> <SHA-256 of all that follows this line>
    {"key": ..., "name": ..., "arch": ..., "nvrtc": [13, 0], "log": ..., "source": ...}
    <the cubin>
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kgen.program import Program
from kgen.runtime import nvrtc

VERSION = 1  # a new format takes a new file suffix too, so that releases can share a folder

ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.nvrtc\d+")
LEFTOVER_NAME = re.compile(r"[0-9a-f]{40}\.(lock|[0-9a-f]{16}\.tmp)")


@dataclass(frozen=True)
class Entry:
    key: str
    name: str
    arch: str
    source: str
    compiled: nvrtc.Compiled


def key_of(program: Program) -> str:
    """A hash of exactly what the compiler is given."""
    content = json.dumps([VERSION, nvrtc.options(program), program.source])
    return hashlib.sha256(content.encode()).hexdigest()[:40]


def path_of(folder: Path, key: str, nvrtc_major: int) -> Path:
    return folder / f"{key}.nvrtc{nvrtc_major}"


def _first_line(body: bytes) -> bytes:
    return f"kgen-cache {VERSION} {hashlib.sha256(body).hexdigest()}".encode()


def read(path: Path) -> Entry | None:
    """The entry, or None if it is damaged. Raises OSError where the file cannot be read."""
    first_line, _, body = path.read_bytes().partition(b"\n")
    if first_line != _first_line(body):
        return None
    header, _, cubin = body.partition(b"\n")
    fields = json.loads(header)
    major, minor = fields["nvrtc"]
    if path != path_of(path.parent, fields["key"], major):  # sound, but another kernel's
        return None
    compiled = nvrtc.Compiled(cubin, fields["log"], (major, minor))
    return Entry(fields["key"], fields["name"], fields["arch"], fields["source"], compiled)


def write(folder: Path, entry: Entry) -> None:
    """Readers see the whole entry or none. There is no fsync: the checksum catches a torn file."""
    compiled = entry.compiled
    fields = {"key": entry.key, "name": entry.name, "arch": entry.arch, "nvrtc": compiled.version}
    header = json.dumps(fields | {"log": compiled.log, "source": entry.source})
    body = header.encode() + b"\n" + compiled.cubin
    make_private(folder)
    draft = folder / f"{entry.key}.{os.urandom(8).hex()}.tmp"
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
            file.write(_first_line(body) + b"\n" + body)
        os.replace(draft, path_of(folder, entry.key, compiled.version[0]))
    finally:
        with suppress(OSError):
            draft.unlink()


def make_private(folder: Path) -> None:
    """Create what is missing of `folder` for this user alone: whoever can write a cubin can run code."""
    for level in (*reversed(folder.parents), folder):
        if not level.is_dir():
            level.mkdir(mode=0o700, exist_ok=True)
