"""Show the GPU, driver, NVRTC and caches in use, and name any mismatch with its cure."""

from __future__ import annotations

import argparse
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import kgen
from kgen.commands.cache import entries
from kgen.errors import KgenError
from kgen.jit import cache, nvrtc, probe
from kgen.jit.program import arch_for

Rows = Iterator[tuple[str, str]]  # a label and its text
PROBLEM = "problem"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a problem was found."


def run(args: argparse.Namespace) -> int:
    found = rows()
    for label, text in found:
        print(f"{label:8} {text}")
    return int(any(label == PROBLEM for label, _ in found))


def rows() -> list[tuple[str, str]]:
    """Problems come last."""
    machine = probe.machine()
    found = [("kgen", kgen.__version__)]
    for section in (_torch, _cards, _compiler, _caches):
        try:
            for row in section(machine):
                found.append(row)
        except (KgenError, OSError) as error:
            found.append((PROBLEM, str(error)))
    found += [
        ("setting", f"{name}={value}") for name, value in os.environ.items() if name.startswith("KGEN_")
    ]
    return sorted(dict.fromkeys(found), key=lambda row: row[0] == PROBLEM)


def _torch(machine: probe.Machine) -> Rows:
    try:
        import torch
    except ImportError:
        yield "torch", "not installed: kernels can be built but not run"
        return
    built_for = torch.version.cuda
    yield "torch", f"{torch.__version__}, " + (f"for CUDA {built_for}" if built_for else "without CUDA")
    if machine.cards and not built_for:
        yield PROBLEM, "this torch cannot use the GPU: install a CUDA build of torch"
    elif (
        built_for and machine.driver_version and int(built_for.split(".")[0]) > machine.driver_version // 1000
    ):
        driver = nvrtc.dotted(machine.driver_version)
        cure = f"update the driver, or install a torch built for CUDA {machine.driver_version // 1000}"
        yield PROBLEM, f"torch is built for CUDA {built_for} but the driver supports {driver}: {cure}"


def _cards(machine: probe.Machine) -> Rows:
    yield "driver", f"CUDA {nvrtc.dotted(machine.driver_version)}" if machine.driver_version else "none"
    if not machine.cards:
        yield "GPU", "none: kernels can be built, and CPU tensors run the PyTorch reference"
    if machine.trouble:
        cure = "check nvidia-smi, CUDA_VISIBLE_DEVICES, and that a container is given the GPU"
        yield PROBLEM, f"the driver reports {machine.trouble}: {cure}"
    for index, card in enumerate(machine.cards):
        try:
            yield f"GPU {index}", f"{card.name}, {arch_for(card.major, card.minor)}"
        except KgenError as error:
            yield f"GPU {index}", card.name
            yield PROBLEM, f"GPU {index}: {error}. Hide it with CUDA_VISIBLE_DEVICES"


def _compiler(machine: probe.Machine) -> Rows:
    if not cache.compiling_allowed():
        yield "NVRTC", "not used: KGEN_NO_COMPILE is set"
        return
    major, minor = nvrtc.version(machine.driver_version)
    mapped = re.search(
        rf" (/.*/libnvrtc\.so\.{major}\S*)$", Path("/proc/self/maps").read_text(), re.MULTILINE
    )
    yield "NVRTC", f"{major}.{minor}" + (f", {mapped[1]}" if mapped else "")


def _caches(machine: probe.Machine) -> Rows:
    writable, majors = cache.writable_folder(), nvrtc.usable_majors(machine.driver_version)
    if cache.compiling_allowed() and not (writable and _can_write(writable)):
        cure = "set KGEN_CACHE_DIR to a writable folder"
        yield PROBLEM, f"new kernels cannot be saved, so each start compiles them again: {cure}"
    usable: set[tuple[str, str]] = set()
    ruled_out: set[tuple[str, str]] = set()
    for folder in cache.folders():
        found = [each for _, each in entries(folder)]
        sound = [each for each in found if each]
        kinds = Counter(f"{each.arch} from NVRTC {each.compiled.version[0]}" for each in sound)
        held = ", ".join(f"{count} for {kind}" for kind, count in sorted(kinds.items())) or "empty"
        yield "cache", f"{folder}{'' if folder == writable else ' (read-only)'}: {held}"
        if folder != writable and not folder.is_dir():
            yield PROBLEM, f"{folder} is not a folder: correct KGEN_READONLY_CACHES"
        if damaged := len(found) - len(sound):
            yield PROBLEM, f"{folder} has {damaged} damaged kernels: run python -m kgen.prebuild again"
        for each in sound:
            (usable if each.compiled.version[0] in majors else ruled_out).add((each.key, each.arch))
    if lost := ruled_out - usable:
        cure = f"prebuild with KGEN_NVRTC={majors[0]}"
        yield PROBLEM, f"{len(lost)} cached kernels come from an NVRTC that cannot be used here: {cure}"
    if not cache.compiling_allowed():
        for arch in sorted({arch_for(card.major, card.minor) for card in machine.cards}):
            if all(built_for != arch for _, built_for in usable):
                yield (
                    PROBLEM,
                    f"compiling is off and no kernel for {arch} is cached: prebuild with --arch {arch}",
                )


def _can_write(folder: Path) -> bool:
    nearest = next(level for level in (folder, *folder.parents) if os.path.exists(level))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
