"""Ties the loading of a kernel to prebuild: records it, and on a miss says how to build it."""

from __future__ import annotations

import logging
import os
import shlex
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from kgen.common.environment import wants_invariance
from kgen.common.forks import delaying_forks
from kgen.errors import CacheMissError
from kgen.formats.spelling import spell_format
from kgen.jit.program import Launch
from kgen.kernels import manifest
from kgen.kernels.manifest import Need
from kgen.kernels.problem import Problem
from kgen.kernels.render import Renderable, render

if TYPE_CHECKING:
    from kgen.jit.driver import Gpu

_log = logging.getLogger("kgen")


def record(need: Need) -> None:
    if path := os.environ.get("KGEN_RECORD"):
        _record(Path(os.path.expanduser(path)).absolute()).add(manifest.line_of(need))


@contextmanager
def needed(need: Need) -> Iterator[None]:
    """Surrounds the first load of `need`'s kernels. No warm call comes here."""
    record(need)
    try:
        with delaying_forks():
            yield
    except CacheMissError as miss:
        raise CacheMissError(f"{miss}. To build it, run:\n{prebuild_command(need)}") from None


def loaded_kernel(gpu: Gpu, spec: Renderable, carveout: int = 0) -> Launch:
    with needed(spec):
        return gpu.load(replace(render(spec), carveout=carveout))


def prebuild_command(need: Need) -> str:
    program = "python -m kgen.prebuild"
    if isinstance(need, Problem):
        plain = Problem(need.format, need.n, need.k, need.arch, need.dtype, need.dtype, experts=need.experts)
        if need == plain and not wants_invariance():  # which that command would follow
            shape = f"--shape {need.shape_text} --dtype {need.dtype} --arch {need.arch}"
            return f"{program} --scheme {shlex.quote(spell_format(need.format))} {shape}"
    return f"echo {shlex.quote(manifest.line_of(need))} | {program} --manifest /dev/stdin"


class _Record:
    """A manifest that ranks share. Each line is written at once, since a server is often killed."""

    def __init__(self, path: Path) -> None:
        self._path, self._read_bytes = path, 0
        self._lines: set[bytes] = set()

    def add(self, line: str) -> None:
        if (encoded := line.encode()) in self._lines:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab+", buffering=0) as file:
                start = file.seek(self._read_bytes)
                added = file.read()  # by anyone, since the last look
                self._read_bytes = start + added.rfind(b"\n") + 1
                self._lines.update(map(bytes.strip, added.removeprefix(BOM_UTF8).splitlines()))
                if encoded not in self._lines:
                    gap = b"\n" if added and not added.endswith(b"\n") else b""
                    file.write(gap + encoded + b"\n")  # one append, so that lines never interleave
        except OSError as error:
            _log.warning("kgen: KGEN_RECORD: cannot add to %s (%s): %s", self._path, error.strerror, line)
        self._lines.add(encoded)


_record = cache(_Record)
