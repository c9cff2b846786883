"""Compile every kernel that some layers will need, ahead of time. No GPU is needed."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from kgen.commands import exit_status
from kgen.commands.model_config import Layer, ModelConfig, layers_of_shapes
from kgen.common.sizes import MAX_M, checked_size, float_name
from kgen.errors import ArgumentError
from kgen.formats.spelling import parse_format, parse_shape
from kgen.jit import jobs, probe
from kgen.jit.program import ARCHITECTURES, arch_for, checked_arch
from kgen.kernels import manifest
from kgen.kernels.epilogues import ACTIVATIONS, MODEL_ACTIVATIONS, gated
from kgen.kernels.manifest import Need
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import GatherSpec
from kgen.select.needs import keep_picks, programs_of


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m kgen.prebuild", description=__doc__, epilog="Options marked * may be repeated."
    )

    def repeatable(flag: str, metavar: str, help: str) -> None:
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"* {help}")

    repeatable("--scheme", "SCHEME", "such as w4a4, or w4a16:group_size=64,symmetric=true")
    repeatable("--shape", "NxK", "a weight's output and input widths; ExNxK for experts")
    repeatable("--activation", "NAME", f"each --shape of even N is also a gate's: {', '.join(ACTIVATIONS)}")
    repeatable("--model", "PATH", "a Hugging Face model's folder, or its config.json")
    parser.add_argument("--tp", type=int, metavar="RANKS", help="shard the model for tensor parallelism")
    repeatable("--manifest", "FILE", "what a run with KGEN_RECORD=FILE used")
    repeatable("--arch", "ARCH", f"{', '.join(ARCHITECTURES)}; by default the manifest's, or this machine's")
    repeatable("--dtype", "DTYPE", "of input and output; by default the model's, or bfloat16")
    parser.add_argument("--max-m", type=int, default=MAX_M, metavar="M", help="the most tokens in one call")
    parser.add_argument("--cache-dir", type=Path, metavar="DIR", help="by default KGEN_CACHE_DIR's")
    parser.add_argument(
        "-j", "--jobs", type=int, metavar="N", help="compilers at once; by default one a core"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the kernels and compile nothing")
    return parser


def _check_combination(args: argparse.Namespace) -> None:
    if not (args.shape or args.model or args.manifest):
        raise ArgumentError("say what to build: --scheme with --shape, or --model, or --manifest")
    if args.tp is not None and not args.model:
        raise ArgumentError("--tp needs --model: a --shape or a manifest is already one rank's")
    if (args.scheme or args.dtype) and not (args.shape or args.model):
        raise ArgumentError("--scheme and --dtype need --shape or --model: a manifest names its own")
    if args.activation and not any(parse_shape(shape)[-2] % 2 == 0 for shape in args.shape):
        raise ArgumentError("--activation needs a --shape of even N: a model or a manifest names its own")
    if args.shape and not (args.scheme or args.model):
        raise ArgumentError("--shape needs --scheme")


def _problems(args: argparse.Namespace, archs: Sequence[str]) -> Iterator[Need]:
    formats, shapes = list(map(parse_format, args.scheme)), list(map(parse_shape, args.shape))
    tp = 1 if args.tp is None else checked_size("--tp", args.tp, 1, 1 << 16)
    named_gates = {shape: args.activation for shape in shapes if shape[-2] % 2 == 0}

    def needs_of(layers_on: Callable[[str], Sequence[Layer]], dtype: str) -> Iterator[Need]:
        for arch, layer in [(target, each) for target in archs for each in layers_on(target)]:
            (_, shape, gemm_k), problems = layer.weight, layer.problems(arch, dtype.lower())
            yield from problems
            if args.tp and layer.projection.cut == "K" and len(shape) == 2:
                yield replace(problems[0], out_dtype="f32")  # RowParallelLinear sums the ranks' products so
            yield from (replace(problems[0], epilogue=gated(name)) for name in named_gates.get(shape, ()))
            if gemm_k != shape[-1]:
                yield GatherSpec(arch, shape[-1])

    if not args.model:
        layers = layers_of_shapes(formats, shapes)
        yield from _with_likely_gates(
            [n for each in args.dtype or ["bfloat16"] for n in needs_of(lambda _: layers, each)]
        )
    for path, dtype in product(args.model, args.dtype or [None]):
        model = ModelConfig.read(Path(path), dtype and float_name("dtype", dtype.lower()))
        layers_on = partial(model.layers, formats, tp, shapes)  # a shape is one more layer
        yield from needs_of(layers_on, dtype or model.dtype)


def _with_likely_gates(needs: list[Need]) -> list[Need]:
    """A model gates the first layer of an MLP. A list that names no gate may be older than that."""
    problems = [need for need in needs if isinstance(need, Problem) and not need.weights.borrowed]
    if any(problem.gated for problem in problems):
        return needs
    downs = {(problem.experts, problem.n, 2 * problem.k) for problem in problems}
    gates = [problem for problem in problems if (problem.experts, problem.k, problem.n) in downs]
    return needs + [replace(each, epilogue=gated(name)) for each, name in product(gates, MODEL_ACTIVATIONS)]


def _needs(args: argparse.Namespace, machine: probe.Machine) -> list[Need]:
    archs = [checked_arch(arch.strip().lower()) for arch in args.arch]
    manifests = [manifest.read(Path(os.path.expanduser(path)), archs) for path in args.manifest]
    needs = [need for listed in manifests for need in _with_likely_gates(listed)]
    if args.shape or args.model:
        archs = archs or sorted({arch_for(card.major, card.minor) for card in machine.cards})
        if not archs:
            raise ArgumentError(f"there is no GPU here, so give --arch: {', '.join(ARCHITECTURES)}")
        needs += _problems(args, archs)
    return list(dict.fromkeys(needs))


def _run(args: argparse.Namespace) -> int:
    start = time.perf_counter()
    _check_combination(args)
    max_m, machine = checked_size("--max-m", args.max_m, 1, MAX_M), probe.machine()
    folder = jobs.target_folder(args.cache_dir)
    needs = _needs(args, machine)
    programs = list(dict.fromkeys(each for need in needs for each in programs_of(need, max_m)))
    # The cache suits this machine's driver, unless KGEN_NVRTC says that it is meant for another.
    driver_version = None if os.environ.get("KGEN_NVRTC") or not machine.cards else machine.driver_version
    if args.dry_run:
        cached = [jobs.is_cached(each, folder, driver_version) for each in programs]
        for program, is_cached in zip(programs, cached):
            print(f"{'cached ' if is_cached else 'missing'}  {program.arch:7} {program.name}")
        print(f"{len(programs)} kernels: {cached.count(False)} to compile, {sum(cached)} already in {folder}")
        return 0
    results = jobs.compile_all(programs, cache_dir=folder, jobs=args.jobs, driver_version=driver_version)
    keep_picks(needs, folder)
    failures = [result.failure for result in results if result.failure]
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    found = sum(result.was_cached for result in results)
    print(
        f"{len(results)} kernels: {len(results) - found - len(failures)} compiled, {len(failures)} failed,"
        f" {found} already in {folder} ({time.perf_counter() - start:.1f} s)"
    )
    return int(bool(failures))


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(_run, _parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
