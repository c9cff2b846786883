"""CUDA source in, cubin out: NVRTC from its wheel, with no toolkit and no GPU."""

from __future__ import annotations

import ctypes
import logging
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from kgen.errors import ArgumentError, CompileError
from kgen.jit.program import HOPPER, Program

MAJORS = (13, 12)  # the newest first

_WHEELS = {13: "nvidia-cuda-nvrtc>=13,<14", 12: "nvidia-cuda-nvrtc-cu12>=12.8"}
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
_EAGER = ("--register-usage-level=10",)  # ptxas spends registers freely on speed,
_WARY = ("--register-usage-level=5", "--minnctapersm=1")  # or less so, and spills none for more blocks an SM
_OLDEST = (12, 8)  # the first that knows sm_100 and sm_120
_BEFORE_12_9 = {"sm_103": "sm_100", "sm_121": "sm_120"}  # whose cubins run on the targets that it lacks
# ptxas silently puts this in place of a group of wgmmas that it takes for unused, and it can be wrong.
_EMPTY_WGMMA = bytes.fromhex("f079ff3f00000000")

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


def options(program: Program, ptxas: Sequence[str] = _EAGER) -> list[str]:
    """Every option that shapes the cubin. The cache's key holds them all."""
    return [
        f"--gpu-architecture={program.arch}",
        "-std=c++17",
        "-fmad=false",  # a fused multiply-add is written as one, so bits do not depend on the compiler
        *(f"--ptxas-options={option}" for option in ("-v", *ptxas)),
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


@cache
def _wheel_library(path: Path) -> ctypes.CDLL:
    """Not through cuda.bindings, which binds one NVRTC for the life of the process."""
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC opens them by their bare name
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def _library(majors: list[int]) -> ctypes.CDLL:
    wheels = installed()
    try:
        if usable := [wheels[major] for major in majors if major in wheels]:
            return _wheel_library(usable[0])
        from cuda.bindings import nvrtc  # which knows where toolkits and conda keep theirs

        return ctypes.CDLL(f"libnvrtc.so.{nvrtc.nvrtcVersion()[1]}")
    except (OSError, RuntimeError) as error:
        raise CompileError(f"NVRTC could not be loaded: pip install '{_WHEELS[majors[0]]}'") from error


def _loaded(driver_version: int | None) -> tuple[ctypes.CDLL, tuple[int, int]]:
    majors = usable_majors(driver_version)
    library, major, minor = _library(majors), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(byref(major), byref(minor))
    if major.value in majors and (major.value, minor.value) >= _OLDEST:
        return library, (major.value, minor.value)
    who = "kgen" if driver_version is None else f"kgen, on a CUDA {dotted(driver_version)} driver,"
    raise CompileError(
        f"this process has NVRTC {major.value}.{minor.value}, but {who} needs another: "
        f"pip install '{_WHEELS[majors[0]]}'"
    )


def version(driver_version: int | None = None) -> tuple[int, int]:
    """Load the newest NVRTC that suits the driver, and say which it is."""
    return _loaded(driver_version)[1]


def compile_program(program: Program, driver_version: int | None = None) -> Compiled:
    """Compile straight to a cubin. ctypes releases the GIL, so threads compile side by side.

    Which kernels ptxas spills is hard to foretell, so those get further tries: with a warier ptxas, and then
    in the more frugal form that a source may have under SPILLED, which can cost it a wave.
    """
    best = _compiled(program, driver_version, _EAGER)
    frugal = replace(program, source="#define SPILLED\n" + program.source)
    frugal_tries = [(frugal, _EAGER), (frugal, _WARY)] if "#ifdef SPILLED" in program.source else []
    for form, ptxas in (program, _WARY), *frugal_tries:
        if best.spill_bytes:
            with suppress(CompileError):  # ptxas may upset its wgmmas
                other = _compiled(form, driver_version, ptxas)
                best = min(best, other, key=lambda each: each.spill_bytes)
    return best


def _compiled(program: Program, driver_version: int | None, ptxas: Sequence[str]) -> Compiled:
    nvrtc, loaded = _loaded(driver_version)
    handle = ctypes.c_void_p()

    def check(status: int) -> None:
        if status:
            raise CompileError(f"NVRTC reported error {status} for {program.name}")

    def fetch(size_of: Any, read: Any) -> bytes:
        size = ctypes.c_size_t()
        check(size_of(handle, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(read(handle, buffer))
        return buffer.raw

    target = program.arch if loaded >= (12, 9) else _BEFORE_12_9.get(program.arch, program.arch)
    flags = [flag.encode() for flag in options(replace(program, arch=target), ptxas)]
    if loaded >= (12, 9):
        flags.append(b"--no-cache")  # NVRTC's own cache would start the driver and write under HOME
    start = time.perf_counter()
    check(nvrtc.nvrtcCreateProgram(byref(handle), program.source.encode(), b"kernel.cu", 0, None, None))
    try:
        failed = nvrtc.nvrtcCompileProgram(handle, len(flags), (ctypes.c_char_p * len(flags))(*flags))
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
        report = log.decode(errors="replace")
        subject = f"{program.name} for {program.arch} with NVRTC {loaded[0]}.{loaded[1]}"
        if failed:
            raise CompileError(f"could not compile {subject}:\n{report}")
        # These notes mean that ptxas serialized wgmma or dropped setmaxnreg: slow at best, a hang at worst.
        if re.search(r"\bC75\d\d\b", report):
            raise CompileError(f"ptxas changed the schedule of {subject}:\n{report}")
        cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        if program.arch == HOPPER and _EMPTY_WGMMA in cubin:
            raise CompileError(f"ptxas dropped a group of wgmmas from {subject}")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(handle))
    _log.info("compiled %s in %.2f s", subject, time.perf_counter() - start)
    return Compiled(cubin, report, loaded)
