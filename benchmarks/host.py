"""What kgen costs the host: a warm start, a first call, a warm call, and memory over many calls.

Prints each figure beside its bar, and exits non-zero if one is missed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from suite import LLAMA_8B

import kgen
from kgen.kernels.space import M_BUCKETS
from kgen.kernels.steps import Input, steps
from kgen.runtime.devices import required_gpu

Bars = Iterator[tuple[str, float, float]]  # what, measured, the most allowed
DEVICE = "cuda"
UNTUNED = [(9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)]  # in no table


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The host's time for one call. The queue is empty at the start, so no launch waits for room."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def warm_start(name: str, layers: list[tuple[int, int]]) -> Bars:
    """The first to run also pays for what a process does once, such as parsing the templates."""
    gpu, total = required_gpu(DEVICE), 0.0
    shapes, before = [f"--shape={n}x{k}" for n, k in layers], gpu.load.cache_info().currsize
    command = [sys.executable, "-m", "kgen.prebuild", "--scheme=w4a16", f"--arch={gpu.arch}", *shapes]
    subprocess.run(command, check=True)
    os.environ["KGEN_NO_COMPILE"] = "1"
    for n, k in layers:
        w, x, out = kgen.quantize(normal(n, k), "w4a16"), normal(M_BUCKETS[-1], k), normal(M_BUCKETS[-1], n)
        total += sum(seconds(partial(kgen.linear, x[:m], w, out=out[:m])) for m in M_BUCKETS)
    del os.environ["KGEN_NO_COMPILE"]
    count = gpu.load.cache_info().currsize - before
    yield f"warm start, {name}, ms a kernel, over {count}", 1e3 * total / count, 10


def first_call() -> Bars:
    for scheme, m, k in (("w4a4", 1, 3072), ("w4a4", 4096, 5120), ("w4a16", 256, 3072), ("fp8", 4096, 3072)):
        call = partial(kgen.linear, normal(m, k), kgen.quantize(normal(5120, k), scheme))
        yield f"first call, cold cache, {scheme} M={m}, s", seconds(call), 2


def warm_call() -> Bars:
    n = k = 256
    weight = normal(n, k)
    for scheme, m in (("w4a16", 1), ("w4a16", 128), ("w8a8", 16), ("w4a4", 1), ("w4a4", 128)):
        x, w, kernel = normal(m, k), kgen.quantize(weight, scheme), kgen.get_kernel(scheme, m, n, k)
        calls = {
            "F.linear": partial(torch.nn.functional.linear, x, weight),
            "linear": partial(kgen.linear, x, w),
            "kernel": partial(kernel, x, w),
        }
        # Taken in turns, so that a slow moment of the host falls on all alike.
        rounds = [[seconds(call, 200) for call in calls.values()] for _ in range(25)]
        theirs, *ours = (1e6 * statistics.median(times) for times in zip(*rounds))
        launches = len(steps(kernel.spec, Input(floats=True)))
        for name, us in zip(list(calls)[1:], ours):
            what = f"{name}, {scheme} M={m}, {launches} launches, us (F.linear {theirs:.1f})"
            yield what, us, theirs * (1 + launches) / 2


def memory(count: int) -> Bars:
    w = kgen.quantize(normal(256, 256), "w4a16")
    inputs = [normal(m, 256) for m in (1, 2, 8, 128)]

    def megabytes_after(calls: int) -> list[float]:
        for _ in range(calls // len(inputs)):
            for x in inputs:
                kgen.linear(x, w)
        torch.cuda.synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        free, total = torch.cuda.mem_get_info()
        return [resident / 1e6, (total - free) / 1e6, torch.cuda.memory_allocated() / 1e6]

    before, after = megabytes_after(10_000), megabytes_after(count)
    # The allocators move in pages, so the host's bar is one byte a call over a million.
    for name, start, end, most in zip(("host", "GPU", "GPU tensor"), before, after, (1, 0, 0)):
        yield f"{name} memory growth over {count:,} calls, MB", end - start, most


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="for the memory figures")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, kgen {kgen.__version__}")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KGEN_CACHE_DIR=folder, KGEN_READONLY_CACHES="", KGEN_NO_COMPILE="0")
        starts = warm_start("Llama", LLAMA_8B), warm_start("untuned", UNTUNED)
        for bars in (*starts, first_call(), warm_call(), memory(args.calls)):
            for what, measured, most in bars:
                missed += measured > most
                verdict = "MISS" if measured > most else "ok"
                print(f"{verdict:4} {what:58} {measured:7.2f}  at most {most:.2f}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
