"""Measure candidate kernels on this GPU, and write a table that selection prefers to its cost model.

Name the table in KGEN_TABLES to use it. Running the same command again carries on where it stopped.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from kgen.commands import exit_status
from kgen.commands.model_config import Layer, ModelConfig, layers_of_shapes
from kgen.common.sizes import MAX_M, checked_size, float_name
from kgen.formats.spelling import parse_format, parse_shape
from kgen.kernels.problem import Problem
from kgen.kernels.space import m_buckets


def _layers(args: argparse.Namespace) -> Callable[[str], list[tuple[Layer, str]]]:
    """For an architecture, each with the type of its input. A model's are those that loading makes."""
    formats, shapes = list(map(parse_format, args.scheme)), list(map(parse_shape, args.shape))
    dtype = None if args.dtype is None else float_name("--dtype", args.dtype)
    tp = 1 if args.tp is None else checked_size("--tp", args.tp, 1, 1 << 16)
    if not args.model:
        return lambda _: [(layer, dtype or "bf16") for layer in layers_of_shapes(formats, shapes)]
    models = [ModelConfig.read(Path(path), dtype) for path in args.model]
    return lambda arch: [
        (layer, dtype or each.dtype)
        for each in models
        for layer in each.layers(formats, tp, shapes, arch)
        if layer.usual
    ]


def _problems(layers: Sequence[tuple[Layer, str]], arch: str) -> list[Problem]:
    found = (layer.problems(arch, dtype) for layer, dtype in layers)
    return list(dict.fromkeys(each for plain, *with_gates in found for each in with_gates or [plain]))


def _run(args: argparse.Namespace) -> int:
    from kgen.runtime.devices import required_gpu
    from kgen.tuning.search import points_for, tune

    layers_on = _layers(args)
    tokens = [checked_size("--m", m, 1, MAX_M) for m in args.m or ()]
    budget = checked_size("--budget", args.budget, 1, 1 << 30)
    jobs = None if args.jobs is None else checked_size("--jobs", args.jobs, 1, 4096)
    arch = required_gpu("cuda").arch
    problems = _problems(layers_on(arch), arch)
    points = [
        each for problem in problems for m in tokens or m_buckets(problem) for each in points_for(problem, m)
    ]
    return tune(points, args.table.expanduser(), budget, jobs)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m kgen.tune", description=__doc__)
    parser.add_argument("--scheme", action="append", default=[], help="such as w4a16; repeatable")
    parser.add_argument("--shape", action="append", default=[], metavar="NxK", help="or ExNxK; repeatable")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="PATH",
        help="a Hugging Face model's folder, or its config.json; repeatable",
    )
    parser.add_argument("--tp", type=int, metavar="RANKS", help="shard the model for tensor parallelism")
    parser.add_argument(
        "--m",
        action="append",
        type=int,
        help="tokens, or a stack's rows; repeatable (default: ten from 1 to 4096, "
        "or for a stack 8 and nine from E to 1024 E)",
    )
    parser.add_argument("--dtype", help="bf16 or fp16, by default the model's or bf16; the table serves both")
    parser.add_argument("--table", type=Path, default=Path("kgen-table.json"), help="written or extended")
    parser.add_argument("--budget", type=int, default=300, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("-j", "--jobs", type=int, help="compilers to run at once (default: one a core)")
    args = parser.parse_args(argv)
    if not (args.model or (args.scheme and args.shape)):
        parser.error("the following arguments are required: --scheme and --shape, or --model")
    if args.tp is not None and not args.model:
        parser.error("--tp needs --model: a --shape is already one rank's")
    return exit_status(_run, args)


if __name__ == "__main__":
    sys.exit(main())
