"""kgen.warmup: fills the cache with all that a live model can ask for."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import torch
from tqdm import tqdm

from kgen.common.forks import delaying_forks
from kgen.common.sizes import MAX_M, checked_size
from kgen.errors import ArgumentError, ArgumentTypeError, CompileError
from kgen.jit import cache, entry, jobs, nvrtc
from kgen.jit.program import Program
from kgen.kernels.manifest import Need
from kgen.runtime.usage import needed, record
from kgen.select.needs import keep_picks, programs_of
from kgen.tuning.in_process import tune_and_adopt
from kgen.tuning.layers import uses_of

_MOST_SECONDS = 1 << 30


def warmup(model: torch.nn.Module, *, max_m: int | None = None, tune: float = 0) -> Path | None:
    """Compiles, in parallel, every kernel that the model can ask for at up to `max_m` tokens.

    With `tune`, it first tunes the model's layers for that many seconds, and this process uses the result.
    It then returns the tuning table's path, which later processes can name in KGEN_TABLES.
    The float type is autocast's, or else that of the model's parameters.
    """
    max_m = MAX_M if max_m is None else checked_size("max_m", max_m, 1, MAX_M)
    _check_tune(tune)
    uses = uses_of(model)
    needs = list(dict.fromkeys(need for use in uses for need in use.needs))
    for need in needs:
        record(need)
    table = tune_and_adopt(uses, max_m, float(tune)) if tune else None
    _build(needs, max_m, uses[0].gpu.driver_version)  # a process has one driver
    return table


def _check_tune(tune: float) -> None:
    if isinstance(tune, bool) or not isinstance(tune, (int, float, Real)):
        raise ArgumentTypeError(f"tune must be a number of seconds; got {tune!r}")
    if not 0 <= tune <= _MOST_SECONDS:
        raise ArgumentError(f"tune must be from 0 to {_MOST_SECONDS} seconds; got {tune}")
    if tune and not cache.compiling_allowed():
        raise ArgumentError(f"tune must be 0 under KGEN_NO_COMPILE=1, since tuning compiles; got {tune}")


def _build(needs: Sequence[Need], max_m: int, driver_version: int | None) -> None:
    majors, missing = nvrtc.usable_majors(driver_version), []
    for need in needs:
        with needed(need):
            for program in programs_of(need, max_m):
                if not cache.compiling_allowed():
                    cache.cubin(program, driver_version)  # which reports a miss as a call would
                elif not cache.find(entry.key_of(program), majors, cache.folders()):
                    missing.append(program)
    if missing:
        _compile(list(dict.fromkeys(missing)), driver_version)
    if cache.compiling_allowed() and (folder := cache.writable_folder()):
        keep_picks(needs, folder)


def _compile(programs: Sequence[Program], driver_version: int | None) -> None:
    try:
        jobs.check_writable(jobs.target_folder(None))
    except ArgumentError:  # workers hand kernels back through that folder, so these stay in memory
        for program in tqdm(programs, "compiling", unit="kernel"):
            with delaying_forks():
                cache.cubin(program, driver_version)
        return
    results = jobs.compile_all(programs, driver_version=driver_version)
    if failures := [result.failure for result in results if result.failure]:
        raise CompileError(f"{len(failures)} of {len(results)} kernels failed. The first: {failures[0]}")
