"""Check this GPU's kernels against the reference, time them beside bf16, and print a report for a bug."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING

from kgen.commands import info
from kgen.common.sizes import MAX_M, checked_size
from kgen.errors import ArgumentError, DeviceError, KgenError
from kgen.formats import Format
from kgen.formats.registry import SCHEMES
from kgen.formats.spelling import parse_format, parse_shape, spell_format
from kgen.jit import cache, jobs
from kgen.kernels.cards import card_of
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.kernels.steps import Input, steps
from kgen.select.dispatch import dispatch_table

if TYPE_CHECKING:
    from kgen.jit.driver import Gpu

_SHAPE = "4096x4096"
_TOKENS = (1, 16, 64, 300, 4096)
_ROW = "{:10} {:11} {:>5} {:>7} {:>9} {:>9} {:>8}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scheme", action="append", help="repeatable; by default every one that the GPU can run")
    add("--shape", action="append", metavar="NxK", help=f"repeatable; default: {_SHAPE}")
    add("-m", action="append", type=int, help=f"tokens; repeatable; default: {', '.join(map(str, _TOKENS))}")
    parser.epilog = "The exit status is 1 if a kernel is wrong or cannot run."


def run(args: argparse.Namespace) -> int:
    formats, shapes = [*map(parse_format, args.scheme or ())], [*map(parse_shape, args.shape or [_SHAPE])]
    if any(len(shape) != 2 for shape in shapes):
        raise ArgumentError(f"--shape must be NxK, with no experts; got {', '.join(args.shape)}")
    counts = [checked_size("-m", m, 1, MAX_M) for m in args.m or _TOKENS]
    print("```")
    try:
        for label, text in info.rows():
            if label != "cache":
                print(f"{label:8} {text}")
        gpu = _gpu()
        chosen = formats or _usable_formats(gpu.arch)
        problems = [Problem.of_shape(*each, gpu.arch, "bf16") for each in product(chosen, shapes)]
        print(
            f"card     {gpu.sm_count} SMs; kernels are chosen as for {card_of(gpu.arch, gpu.sm_count).name}"
        )
        _compile(gpu, problems, counts)
        print("\n" + _ROW.format("scheme", "N x K", "M", "error", "us", "bf16 us", "speed-up", "kernel"))
        outcomes = list(_outcomes(gpu, problems, counts))
        passed, left = sum(outcomes), len(problems) * len(counts) - len(outcomes)
        print(f"\n{passed} passed, {len(outcomes) - passed} failed" + f", {left} not run" * bool(left))
        return int(not all(outcomes))
    finally:
        print("```", flush=True)


def _gpu() -> Gpu:
    import torch

    from kgen.runtime.devices import required_gpu

    if not torch.cuda.is_available():
        raise DeviceError("PyTorch sees no GPU to report on")
    return required_gpu(None)


def _usable_formats(arch: str) -> Iterator[Format]:
    for format in map(Format, SCHEMES):
        with suppress(DeviceError):
            yield Problem(format, 1, 1, arch).format


def _compile(gpu: Gpu, problems: Sequence[Problem], counts: Sequence[int]) -> None:
    """On every core. One that fails does so again when it is run, and is reported then."""
    if cache.compiling_allowed():
        specs = (dispatch_table(each, True).choose(m, gpu.sm_count) for each, m in product(problems, counts))
        programs = (render(kernel) for spec in specs for kernel in steps(spec, Input(floats=True)))
        with suppress(ArgumentError):  # there is no folder to keep them in
            jobs.compile_all(programs, driver_version=gpu.driver_version, progress=sys.stderr.isatty())


def _outcomes(gpu: Gpu, problems: Sequence[Problem], counts: Sequence[int]) -> Iterator[bool]:
    from kgen.tuning.bench import tolerance
    from kgen.tuning.comparison import Comparison, is_usable

    for problem in problems:
        comparison = Comparison(problem)
        for m in counts:
            spec = dispatch_table(problem, True).choose(m, gpu.sm_count)
            case = spell_format(problem.format), problem.shape_text, m
            try:
                error, ours, bf16 = comparison.measured(m)
            except (KgenError, RuntimeError) as fault:
                print(_ROW.format(*case, *"----", f"FAILED {spec.tiling}: {fault}"), flush=True)
                yield False
                if not is_usable():
                    return
                continue
            right = error <= tolerance(spec)
            figures = f"{error:.2%}", f"{ours:.1f}", f"{bf16:.1f}", f"{bf16 / ours:.2f}x"
            print(_ROW.format(*case, *figures, "WRONG " * (not right) + spec.tiling), flush=True)
            yield right
