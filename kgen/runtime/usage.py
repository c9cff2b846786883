"""Ties the loading of a kernel to prebuild: records it, and on a miss says how to build it."""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from kgen import manifest
from kgen.errors import CacheMissError
from kgen.layer import Layer
from kgen.manifest import Need
from kgen.spelling import spell_format

_log = logging.getLogger("kgen")


@contextmanager
def needed(need: Need) -> Iterator[None]:
    """Surrounds the first load of `need`'s kernels. No warm call comes here."""
    if path := os.environ.get("KGEN_RECORD"):
        _record(Path(os.path.expanduser(path)).absolute(), manifest.line_of(need))
    try:
        yield
    except CacheMissError as miss:
        raise CacheMissError(f"{miss}. To build it, run:\n{prebuild_command(need)}") from None


def prebuild_command(need: Need) -> str:
    program = "python -m kgen.prebuild"
    if isinstance(need, Layer):
        plain = Layer(need.format, need.n, need.k, need.arch, need.dtype, need.dtype, experts=need.experts)
        if need == plain:
            shape = f"--shape {need.shape_text} --dtype {need.dtype} --arch {need.arch}"
            return f"{program} --scheme {shlex.quote(spell_format(need.format))} {shape}"
    return f"echo {shlex.quote(manifest.line_of(need))} | {program} --manifest /dev/stdin"


@cache
def _record(path: Path, line: str) -> None:
    """Written at once, since a server is more often killed than ended."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab+", buffering=0) as file:
            file.seek(0)
            earlier = file.read()
            if line.encode() not in earlier:
                gap = b"\n" if earlier and not earlier.endswith(b"\n") else b""
                file.write(gap + line.encode() + b"\n")  # one append, so that ranks can share the file
    except OSError as error:
        _log.warning("kgen: KGEN_RECORD: cannot add to %s (%s): %s", path, error.strerror, line)
