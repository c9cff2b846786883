"""Quantize a layer, generate and compile its kernel, run it, and compare it with bf16."""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from functools import partial

import kgen
from kgen.common.sizes import MAX_M, ceil_div, checked_size
from kgen.errors import ArgumentError
from kgen.formats.spelling import parse_format, parse_shape, spell_format
from kgen.jit.program import HOPPER
from kgen.kernels.problem import Problem

_COLD_BYTES = 200 << 20  # well past any L2: in a model, other layers have evicted a weight by its next use


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheme", default="w4a4", help="default: %(default)s")
    parser.add_argument("--shape", default="4096x4096", metavar="NxK", help="default: %(default)s")
    parser.add_argument("-m", type=int, default=16, help="tokens; default: %(default)s")


def run(args: argparse.Namespace) -> int:
    format, shape = parse_format(args.scheme), parse_shape(args.shape)
    if len(shape) != 2:
        raise ArgumentError(f"--shape must be NxK, with no experts; got {args.shape!r}")
    n, k = shape
    m = checked_size("-m", args.m, 1, MAX_M)
    Problem(format, n, k, HOPPER)  # refuses a wrong size before anything is allocated
    import torch

    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    torch.manual_seed(0)
    weight, x = torch.randn(n, k, device=device).bfloat16(), torch.randn(m, k, device=device).bfloat16()
    w = kgen.quantize(weight, format)
    size = sum(tensor.nbytes for tensor in w.tensors.values())
    print(f"layer   {spell_format(format)}, M={m} N={n} K={k}")
    print(f"weight  {size / 1e6:.1f} MB, from {weight.nbytes / 1e6:.1f} MB in bf16")

    start = time.perf_counter()
    kernel = kgen.get_kernel(format, m, n, k, arch=None if on_gpu else HOPPER)
    seconds, lines = time.perf_counter() - start, kernel.source.count("\n")
    print(f"kernel  {kernel.spec.name} for {kernel.spec.arch}")
    print(
        f"        {lines} lines of CUDA, a {len(kernel.cubin) / 1e3:.0f} kB cubin, ready in {seconds:.2f} s"
    )

    def error(y: torch.Tensor, expected: torch.Tensor) -> str:
        return f"{(y.float().cpu() - expected.float().cpu()).norm() / expected.float().norm().item():.2%}"

    exact, reference = x.float() @ weight.float().T, kgen.linear(x.cpu(), w.to("cpu"))
    if not on_gpu:
        print(f"error   {error(reference, exact)} from the unquantized layer, by the PyTorch reference")
        print(f"There is no GPU here: the kernel was compiled for {HOPPER}, but nothing was launched.")
        return 0
    y = kernel(x, w)
    print(f"error   {error(y, exact)} from the unquantized layer, {error(y, reference)} from the reference")

    def copies(one_size: int) -> range:
        return range(min(200, ceil_div(_COLD_BYTES, one_size) + 1))

    ours = _microseconds([partial(kernel, x, copy.deepcopy(w)) for _ in copies(size)])
    theirs = _microseconds([partial(torch.mm, x, weight.clone().T) for _ in copies(weight.nbytes)])
    card = torch.cuda.get_device_name()
    print(f"time    {ours:.1f} us, against {theirs:.1f} us in bf16: {theirs / ours:.1f}x on {card}")
    return 0


def _microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The device time of one call, from a graph of them all, so that Python's own time is left out."""
    import torch

    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replays = 10
    graph.replay()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / (replays * len(calls))
