"""What the cache, job and command tests share: tiny kernels, a clean environment and child processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kgen.jit import cache, nvrtc
from kgen.jit.program import Program

ROOT = Path(__file__).parents[1]
SETTINGS = ("KGEN_DEPENDENT_LAUNCH", "KGEN_NO_COMPILE", "KGEN_NVRTC", "KGEN_READONLY_CACHES", "KGEN_RECORD")

needs_both_compilers = pytest.mark.skipif(
    set(nvrtc.installed()) != {12, 13}, reason="needs the wheels of NVRTC 12 and 13"
)


def tiny(value=2, arch="sm_90a"):
    source = f'extern "C" __global__ void times_{value}(float* x) {{ x[threadIdx.x] *= {value}; }}'
    return Program(f"times_{value}", source, arch, 32, 0)


# How a child process names `tiny()`, without importing pytest.
TINY = f"from kgen.jit.program import Program\nfrom kgen.jit import cache, nvrtc\ntiny = {tiny()!r}\n"


def empty_cache(tmp_path, monkeypatch):
    """Point kgen at a cache folder that does not exist yet, and return it."""
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "kernel cache"))
    monkeypatch.setattr(cache, "_unsaved", {})
    monkeypatch.setattr(cache, "_warned", set())
    return tmp_path / "kernel cache"


def start(*arguments, cwd=None, **variables):
    """Start Python on this checkout. A variable given as None is unset."""
    merged = os.environ | {"PYTHONPATH": ROOT} | variables
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, text=True, **pipes
    )


def finish(child):
    """The output of a child that must succeed."""
    try:
        output, errors = child.communicate(timeout=600)
    finally:
        child.kill()
    assert child.returncode == 0, output + errors
    return output


def python(*arguments, **options):
    return finish(start(*arguments, **options))


def snapshot(folder):
    """Changes if anything in the folder is written, even for a moment."""
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
