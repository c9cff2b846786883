"""Measure candidate kernels on this GPU, and write a table that selection prefers to its cost model.

Name the table in KGEN_TABLES to use it. Running the same command again carries on where it stopped.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from kgen.commands import exit_status
from kgen.common.sizes import MAX_M, checked_size, float_name
from kgen.formats.spelling import parse_format, parse_shape
from kgen.kernels.problem import Problem
from kgen.kernels.space import m_buckets


def _run(args: argparse.Namespace) -> int:
    from kgen.runtime.devices import required_gpu
    from kgen.tuning.search import points_for, tune

    formats, shapes = list(map(parse_format, args.scheme)), list(map(parse_shape, args.shape))
    tokens = [checked_size("--m", m, 1, MAX_M) for m in args.m or ()]
    budget = checked_size("--budget", args.budget, 1, 1 << 30)
    jobs = None if args.jobs is None else checked_size("--jobs", args.jobs, 1, 4096)
    dtype = float_name("--dtype", args.dtype)
    arch = required_gpu("cuda").arch
    problems = [Problem.of_shape(format, shape, arch, dtype) for format in formats for shape in shapes]
    points = [
        each for problem in problems for m in tokens or m_buckets(problem) for each in points_for(problem, m)
    ]
    return tune(points, args.table.expanduser(), budget, jobs)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m kgen.tune", description=__doc__)
    parser.add_argument("--scheme", action="append", required=True, help="such as w4a16; repeatable")
    parser.add_argument("--shape", action="append", required=True, metavar="NxK", help="or ExNxK; repeatable")
    parser.add_argument(
        "--m",
        action="append",
        type=int,
        help="tokens, or a stack's rows; repeatable (default: ten from 1 to 4096, "
        "or for a stack 8 and nine from E to 1024 E)",
    )
    parser.add_argument("--dtype", default="bf16", help="bf16 or fp16; the table serves both")
    parser.add_argument("--table", type=Path, default=Path("kgen-table.json"), help="written or extended")
    parser.add_argument("--budget", type=int, default=300, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("-j", "--jobs", type=int, help="compilers to run at once (default: one a core)")
    return exit_status(_run, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
