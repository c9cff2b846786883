"""Time on Hopper the kernels that an sm_89 would get, beside Marlin, and hold them against their bars.

They have 99 KB of shared memory, no Hopper-only instruction and no PDL. The rows are as run.py's, and the
exit status says whether a bar is missed.
"""

from __future__ import annotations

import argparse
import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean as mean

import peers
from score import Times
from suite import DECODING, LLAMA_W4A16, Case, format_of
from timing import copies_needed, microseconds
from verdict import Bars, conclude, speedup
from vllm_peers import marlin

import kgen
from kgen.jit.jobs import compile_all
from kgen.jit.program import HOPPER, TYPICAL_SMS, stand_in
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.kernels.steps import kernels_of
from kgen.runtime.devices import standing_in
from kgen.select.dispatch import dispatch_table

ARCH = "sm_89"
W8A8 = [Case("llama", "w8a8", 4096, 6144, 4096), Case("llama", "w8a8", 4096, 4096, 14336)]
# What decoding ran on when `mma` was the only mainloop for this target, by M, N and K.
BEFORE = {
    (1, 6144, 4096): "mma tokens=1 row_tiles=1 warps_n=3 warps_k=4 depth=8",
    (16, 6144, 4096): "mma tokens=16 row_tiles=1 warps_n=3 warps_k=4 depth=2",
    (1, 4096, 4096): "mma tokens=1 row_tiles=1 warps_n=2 warps_k=8 depth=4",
    (16, 4096, 4096): "mma tokens=16 row_tiles=1 warps_n=2 warps_k=8 depth=1",
    (1, 28672, 4096): "mma tokens=1 row_tiles=1 warps_n=2 warps_k=8 depth=4",
    (16, 28672, 4096): "mma tokens=16 row_tiles=2 warps_n=4 warps_k=2 depth=4",
    (1, 4096, 14336): "mma tokens=1 row_tiles=1 warps_n=2 warps_k=8 depth=4",
    (16, 4096, 14336): "mma tokens=16 row_tiles=1 warps_n=2 warps_k=8 depth=1",
}


def pick(case: Case, sms: int) -> Spec:
    return dispatch_table(Problem(format_of(case.scheme), case.n, case.k, ARCH), False).choose(case.m, sms)


def compiled(sms: int, driver_version: int | None = None) -> dict[Case, Spec]:
    specs = {case: pick(case, sms) for case in LLAMA_W4A16 + W8A8}
    programs = (stand_in(HOPPER, render(each)) for spec in specs.values() for each in kernels_of(spec))
    compile_all(programs, driver_version=driver_version, progress=False)
    return specs


def timed(case: Case, spec: Spec) -> Iterator[tuple[str, float]]:
    copies = copies_needed(case.weight_bytes)
    own = {variant: microseconds(calls) for variant, calls in peers.kgen(case, copies)}
    yield from own.items()
    yield from ((variant, microseconds(calls)) for variant, calls in marlin(case, copies))
    if case.m > DECODING:
        return
    before = parse_tiling(spec.problem, BEFORE[case.m, case.n, case.k])
    if before == spec:  # a second timing could differ only by noise
        yield "kgen-before", own["kgen"]
        return
    kernel = kgen.get_kernel(spec.problem.format, case.m, case.n, case.k, spec=before)
    x, w = peers.normal(case.m, case.k), peers.kgen_weight(case)
    yield "kgen-before", microseconds([partial(kernel, x, copy.deepcopy(w)) for _ in range(copies)])


def bars(times: Times) -> Bars:
    for m in (64, 256, 4096):
        yield f"w4a16 against Marlin, M={m}", mean(speedup(times, c) for c in LLAMA_W4A16 if c.m == m), 1.1
    for m in (1, 16):
        gains = (times[c]["kgen-before"] / times[c]["kgen"] for c in LLAMA_W4A16 if c.m == m)
        yield f"w4a16 against before, M={m}", mean(gains), 1.0
    for c in W8A8:
        yield f"w8a8 TOPS, {c.m}x{c.n}x{c.k}", 2 * c.m * c.n * c.k / times[c]["kgen"] / 1e6, 700


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="only fill the cache, which needs no GPU")
    if parser.parse_args().compile:
        compiled(TYPICAL_SMS[HOPPER])
        return
    times: Times = defaultdict(dict)
    with standing_in(ARCH) as gpu:
        for case, spec in compiled(gpu.sm_count, gpu.driver_version).items():
            for variant, us in timed(case, spec):
                times[case][variant] = us
                print(*case, variant, f"{us:.2f}", sep=",", flush=True)
    conclude(bars(times))


if __name__ == "__main__":
    main()
