"""CUDA source in, cubin out: NVRTC from its wheel, with no toolkit and no GPU."""

from __future__ import annotations

import ctypes
import logging
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.errors import ArgumentError, CompileError
from kgen.program import Program

MAJORS = (13, 12)  # the newest first

_WHEELS = {13: "nvidia-cuda-nvrtc>=13,<14", 12: "nvidia-cuda-nvrtc-cu12>=12.8"}
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
_OLDEST = (12, 8)  # the first that knows sm_100 and sm_120

_log = logging.getLogger("kgen")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    version: tuple[int, int]  # of the NVRTC that made it

    @property
    def registers(self) -> int:
        return self._largest(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._largest(r"(\d+) bytes spill stores") + self._largest(r"(\d+) bytes spill loads")

    @property
    def stack_bytes(self) -> int:
        return self._largest(r"(\d+) bytes stack frame")

    def _largest(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)


def options(program: Program) -> list[str]:
    """Every option that shapes the cubin. The cache's key holds them all."""
    return [
        f"--gpu-architecture={program.arch}",
        "-std=c++17",
        "-fmad=false",  # a fused multiply-add is written as one, so bits do not depend on the compiler
        "--ptxas-options=-v",
        "--ptxas-options=--register-usage-level=10",
    ]


def usable_majors(driver_version: int | None = None) -> list[int]:
    """The NVRTC versions whose cubins this driver loads and KGEN_NVRTC allows, the newest first."""
    forced = os.environ.get("KGEN_NVRTC", "").strip()
    if forced and forced not in map(str, MAJORS):
        raise ArgumentError(f"KGEN_NVRTC must be 12 or 13; got {forced!r}")
    allowed = [int(forced)] if forced else list(MAJORS)
    if driver_version is None:
        return allowed
    if driver_version // 1000 < allowed[-1]:
        cure = "unset KGEN_NVRTC or update the driver" if forced else "update the driver"
        raise CompileError(
            f"a CUDA {dotted(driver_version)} driver cannot load kernels from NVRTC {allowed[-1]}: {cure}"
        )
    return [major for major in allowed if major <= driver_version // 1000]


def dotted(driver_version: int) -> str:
    return f"{driver_version // 1000}.{driver_version % 1000 // 10}"


def installed() -> dict[int, Path]:
    """The library of each NVRTC wheel on the import path, by major version."""
    candidates = (
        (major, Path(root, folder, f"libnvrtc.so.{major}"))
        for root in reversed(sys.path)  # so that the first on the path is the one kept
        for major, folder in _WHEEL_FOLDERS.items()
    )
    return {major: path for major, path in candidates if os.path.isfile(path)}


_bound: list[tuple[int, int]] = []  # cuda.bindings binds one NVRTC, once, for the life of the process


def _bind(majors: list[int]) -> tuple[int, int]:
    from cuda.bindings import nvrtc

    wheels = installed()
    chosen = next((wheels[major] for major in majors if major in wheels), None)
    try:
        if chosen:
            # The bindings take a library that is already loaded. NVRTC opens its builtins by bare name,
            # and finds them only if they are loaded too.
            for library in (*chosen.parent.glob("libnvrtc-builtins.so.*"), chosen):
                ctypes.CDLL(str(library))
        _, major, minor = nvrtc.nvrtcVersion()
    except (OSError, RuntimeError) as error:
        raise CompileError(f"NVRTC could not be loaded: pip install '{_WHEELS[majors[0]]}'") from error
    return major, minor


def version(driver_version: int | None = None) -> tuple[int, int]:
    """Load the newest NVRTC that suits the driver, and say which it is."""
    majors = usable_majors(driver_version)
    if not _bound:
        _bound.append(_bind(majors))
    major, minor = _bound[0]
    if major in majors and (major, minor) >= _OLDEST:
        return major, minor
    wanted = majors[0]
    who = "kgen" if driver_version is None else f"kgen, on a CUDA {dotted(driver_version)} driver,"
    cure = f"pip install '{_WHEELS[wanted]}'"
    if wanted != major and wanted in installed():
        cure = f"set KGEN_NVRTC={wanted} and fill the cache with python -m kgen.prebuild"
    raise CompileError(f"this process has loaded NVRTC {major}.{minor}, but {who} needs {wanted}: {cure}")


def compile_program(program: Program, driver_version: int | None = None) -> Compiled:
    """Compile straight to a cubin. NVRTC releases the GIL, so threads compile side by side."""
    loaded = version(driver_version)
    from cuda.bindings import nvrtc

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise CompileError(f"NVRTC reported {nvrtc.nvrtcResult(result[0]).name} for {program.name}")
        return result[-1]

    def fetch(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(checked(size_of(handle)))
        checked(read(handle, buffer))
        return bytes(buffer)

    flags = [flag.encode() for flag in options(program)]
    if loaded >= (12, 9):
        flags.append(b"--no-cache")  # NVRTC's own cache would start the driver and write under HOME
    start = time.perf_counter()
    handle = checked(nvrtc.nvrtcCreateProgram(program.source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(handle, len(flags), flags)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
        report = log.decode(errors="replace")
        subject = f"{program.name} for {program.arch} with NVRTC {loaded[0]}.{loaded[1]}"
        if failed:
            raise CompileError(f"could not compile {subject}:\n{report}")
        # These notes mean that ptxas serialized wgmma or dropped setmaxnreg: slow at best, a hang at worst.
        if re.search(r"\bC75\d\d\b", report):
            raise CompileError(f"ptxas changed the schedule of {subject}:\n{report}")
        cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
    _log.info("compiled %s in %.2f s", subject, time.perf_counter() - start)
    return Compiled(cubin, report, loaded)
