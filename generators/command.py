"""The command line that every family's script shares."""

from __future__ import annotations

import argparse
import os
import random
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from generators import sweep
from generators.case import HELPERS, Case, parse_case
from generators.workers import run_all
from kgen.errors import ArgumentError, KgenError
from kgen.jit.jobs import Result, compile_all
from kgen.jit.program import ARCHITECTURES, HOPPER, checked_arch, stand_in
from kgen.kernels.mainloops import MAINLOOPS

_GPU_WORKERS = 4  # more would only take turns on the card
_SECONDS = {"gpu": 30.0, "emulator": 300.0}


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number; got {text!r}")
    return int(text)


def _shard(text: str) -> slice:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"must be I/N, with I from 1 to N; got {text!r}")
    return slice(int(found[1]) - 1, None, int(found[2]))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"must be a regular expression: {error}") from error


def _parser(schemes: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=f"Sweeps the kernels of {', '.join(schemes)}.")
    add = parser.add_argument_group("what to do (by default, --list)").add_argument
    add("--list", action="store_true", help="print a line for each case")
    add("--emit", type=Path, metavar="DIR", help="write each kernel as a .cu file")
    add("--compile", action="store_true", help="compile, and print registers, shared memory and spills")
    add("--check", action="store_true", help="compare with the reference, on the GPU or else emulated")

    group = parser.add_argument_group("which cases (by default, each pair of options for each scheme)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--pairs", action="store_true", help="each pair of options once, the scheme being one of them")
    add("--small", action="store_true", help="each value of an option once, at few tokens: for sanitizers")
    add = group.add_argument
    add("--case", action="append", help="just this case, as --list prints it; may be repeated")
    add("--arch", help=f"{', '.join(ARCHITECTURES)}; by default the GPU's for --check, and else {HOPPER}")
    add("--scheme", action="append", choices=schemes, help="may be repeated")
    add("--mainloop", action="append", choices=[*MAINLOOPS, *HELPERS], help="may be repeated")
    add("--match", action="append", type=_pattern, default=[], metavar="REGEX", help="in the case's line")
    add("--sample", type=_count, metavar="N", help="N of the cases, at random")
    add("--seed", type=_count, default=0, help="picks the cases, their data and the emulator's order")
    add("--shard", type=_shard, default=slice(None), metavar="I/N", help="every Nth case, from the Ith")

    add = parser.add_argument_group("how to check").add_argument
    add("--emulate", action="store_true", help="use the emulator even where there is a GPU")
    add("--workers", type=_count, metavar="N", help="checking processes; 0 checks in this one")
    add("--timeout", type=_count, metavar="SECONDS", help="after which a worker's case counts as hung")
    return parser


def _cases(args: argparse.Namespace, schemes: Sequence[str]) -> list[Case]:
    def keep(case: Case) -> bool:
        wanted = not args.mainloop or case.mainloop in args.mainloop
        return wanted and all(pattern.search(str(case)) for pattern in args.match)

    schemes = list(dict.fromkeys(args.scheme or schemes))
    if args.case:
        cases = [parse_case(text, args.arch) for text in args.case]
    elif args.pairs or args.small:
        cases = sweep.sample(schemes, args.arch, args.seed, 1 if args.small else 2, keep)
    else:
        cases = sweep.full(schemes, args.arch, args.seed, keep)
    if args.sample is not None and args.sample < len(cases):
        cases = [cases[i] for i in sorted(random.Random(args.seed).sample(range(len(cases)), args.sample))]
    return cases[args.shard]


def _emit(cases: list[Case], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    programs = {program: None for case in cases for program in case.programs()}
    for number, program in enumerate(programs):  # names alone can repeat: they leave the dtypes out
        (folder / f"{number:04}_{program.name}.cu").write_text(program.source)
    print(f"wrote {len(programs)} kernels to {folder}")


def _compiled(cases: list[Case], arch: str, driver_version: int | None) -> dict[Case, list[Result]]:
    programs = {case: case.programs() for case in cases}
    everything = (stand_in(arch, program) for own in programs.values() for program in own)
    results = iter(compile_all(everything, driver_version=driver_version, progress=os.isatty(2)))
    return {case: [next(results) for _ in own] for case, own in programs.items()}


def _failure(results: list[Result]) -> str | None:
    return next((result.failure for result in results if result.failure), None)


def _compile(cases: list[Case], arch: str, driver_version: int | None) -> Iterator[tuple[Case, str | None]]:
    compiled = _compiled(cases, arch, driver_version)
    print(f"{'registers':>9} {'shared':>7} {'spills':>6}  case")
    for case, results in compiled.items():
        main, spills = results[-1], sum(result.spill_bytes for result in results)
        print(f"{main.registers:9} {main.program.shared_bytes:7} {spills:6}  {case}")
        yield case, _failure(results) or (f"it spills {spills} bytes" if spills else None)


def _check(
    cases: list[Case], args: argparse.Namespace, driver_version: int | None
) -> Iterator[tuple[Case, str | None]]:
    from generators.check import Checker

    card = f"{'an emulated' if args.emulate else 'a real'} {args.host}"
    standing = f", which stands in for {args.arch}" * (args.host != args.arch)
    print(f"checking {len(cases)} cases on {card}{standing}", flush=True)
    if not args.emulate:  # all at once, so that the GPU never waits for the compiler
        compiled = _compiled(cases, args.host, driver_version)
        failures = {case: _failure(results) for case, results in compiled.items()}
        yield from ((case, failure) for case, failure in failures.items() if failure)
        cases = [case for case in cases if not failures[case]]
    workers = args.workers
    if workers is None:
        workers = min(len(os.sched_getaffinity(0)), len(cases) if args.emulate else _GPU_WORKERS)
    timeout = args.timeout or _SECONDS["emulator" if args.emulate else "gpu"]
    yield from run_all(Checker(args.emulate, args.seed, crowd=not args.small), cases, workers, timeout)


def _report(outcomes: Iterator[tuple[Case, str | None]], repeat: list[str]) -> bool:
    passed = failed = 0
    for case, fault in outcomes:
        passed, failed = passed + (not fault), failed + bool(fault)
        if fault:
            command = shlex.join(["python", "-m", "generators", *repeat, "--case", str(case)])
            print(f"FAILED: {fault}\n  {command}", flush=True)
    print(f"{passed} passed, {failed} failed")
    return passed > 0 and not failed


def _choose_target(args: argparse.Namespace) -> int | None:
    """Settles `args.arch`, `.host` and `.emulate`, and gives the driver's version if the GPU is used."""
    gpu = None
    if args.check and not args.emulate:
        from generators.check import local_gpu

        gpu = local_gpu()
    args.emulate, args.arch = not gpu, checked_arch(args.arch or (gpu.arch if gpu else HOPPER))
    args.host = gpu.arch if gpu else args.arch
    if args.host not in (args.arch, HOPPER):  # which can stand in for any other
        raise ArgumentError(f"--arch must be this GPU's, {args.host}, unless you add --emulate")
    return gpu.driver_version if gpu else None


def _run(args: argparse.Namespace, schemes: Sequence[str]) -> bool:
    driver_version = _choose_target(args)
    cases = _cases(args, schemes)
    succeeded = bool(cases)
    if not cases:
        print("the sweep is empty")
    if args.list or not (args.emit or args.compile or args.check):
        print("".join(f"{case}\n" for case in cases), end="")
    if args.emit:
        _emit(cases, args.emit)
    if args.compile:
        succeeded &= _report(_compile(cases, args.arch, driver_version), ["--compile", "--arch", args.arch])
    if args.check:
        repeat = ["--check", "--arch", args.arch, "--seed", str(args.seed)]
        repeat += ["--emulate"] if args.emulate else ["--small"] if args.small else []
        succeeded &= _report(_check(cases, args, driver_version), repeat)
    return succeeded


def main(schemes: Sequence[str], argv: Sequence[str] | None = None) -> int:
    parser = _parser(schemes)
    args = parser.parse_args(argv)
    try:
        return 0 if _run(args, schemes) else 1
    except (KgenError, OSError) as error:
        parser.error(str(error))
