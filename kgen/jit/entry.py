"""One compiled kernel as one sealed file.

Its body is a line of text and then the binary:

    {"key": ..., "name": ..., "arch": ..., "nvrtc": [13, 0], "log": ..., "source": ...}
    <the cubin>
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from kgen.jit import nvrtc, sealed
from kgen.jit.program import Program

ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.nvrtc\d+")


@dataclass(frozen=True)
class Entry:
    key: str
    name: str
    arch: str
    source: str
    compiled: nvrtc.Compiled


def key_of(program: Program) -> str:
    """A hash of exactly what the compiler is given."""
    return sealed.key_of(nvrtc.options(program), program.source)


def path_of(folder: Path, key: str, nvrtc_major: int) -> Path:
    return folder / f"{key}.nvrtc{nvrtc_major}"


def read(path: Path) -> Entry | None:
    """The entry, or None if it is damaged. Raises OSError where the file cannot be read."""
    if (body := sealed.read(path)) is None:
        return None
    header, _, cubin = body.partition(b"\n")
    fields = json.loads(header)
    major, minor = fields["nvrtc"]
    if path != path_of(path.parent, fields["key"], major):  # sound, but another kernel's
        return None
    compiled = nvrtc.Compiled(cubin, fields["log"], (major, minor))
    return Entry(fields["key"], fields["name"], fields["arch"], fields["source"], compiled)


def write(folder: Path, entry: Entry) -> None:
    compiled = entry.compiled
    fields = {"key": entry.key, "name": entry.name, "arch": entry.arch, "nvrtc": compiled.version}
    header = json.dumps(fields | {"log": compiled.log, "source": entry.source})
    sealed.write(path_of(folder, entry.key, compiled.version[0]), header.encode() + b"\n" + compiled.cubin)
