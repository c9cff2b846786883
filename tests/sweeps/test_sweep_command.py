"""The sweeps' command line, and how it carries on past a failure."""

import os
import pkgutil
import re
import shlex
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import generators
from generators import check, workers
from generators.case import parse_case
from generators.command import main
from kgen.formats.registry import SCHEMES
from kgen.jit.program import HOPPER

QUANTIZERS = ["--mainloop", "quantizer", "--small"]


@pytest.fixture
def sweep(capsys):
    def run(*arguments, status=0):
        assert main(["w8a8"], arguments) == status
        return capsys.readouterr().out.splitlines()

    return run


def test_a_family_runs_as_a_script_and_lists_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "generators.w4a8", "--sample", "3"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    schemes = [line.split()[0] for line in result.stdout.splitlines()]
    assert len(schemes) == 3 and set(schemes) <= {"w4a8", "w4afp8"}
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_every_scheme_has_a_script():
    names = [each.name for each in pkgutil.iter_modules(generators.__path__)]
    swept = [
        scheme for name in names for scheme in getattr(import_module(f"generators.{name}"), "FAMILY", ())
    ]
    assert sorted(swept) == sorted(SCHEMES)


def test_listed_cases_read_back(sweep):
    lines = sweep("--list")
    assert len(set(lines)) == len(lines) > 100
    assert [str(parse_case(line, HOPPER)) for line in lines] == lines


def test_filters_samples_and_shards(sweep):
    everything = sweep()
    assert sorted(line for i in "123" for line in sweep("--shard", f"{i}/3")) == sorted(everything)
    assert sweep("--sample", "5") == sweep("--sample", "5") != sweep("--sample", "5", "--seed", "1")
    assert len(set(sweep("--sample", "5")) & set(everything)) == 5
    chosen = sweep("--mainloop", "wgmma_ss", "--match", "pair=2")
    assert chosen and all(re.search("wgmma_ss .*pair=2", line) for line in chosen)


def test_emit_writes_whole_kernels(sweep, tmp_path):
    sweep("--emit", str(tmp_path / "new"), "--sample", "3")
    sources = {path.read_text() for path in (tmp_path / "new").glob("*.cu")}
    cases = [parse_case(line, HOPPER) for line in sweep("--sample", "3")]
    assert sources == {program.source for case in cases for program in case.programs()}
    assert len(sources) >= 3 and all("__global__" in each and "#include" not in each for each in sources)


def test_compile_prints_a_table(sweep):
    header, row, total = sweep("--compile", "--arch", "sm_80", "--case", "w8a8 n=1 k=64: quantizer")
    assert header.split() == ["registers", "shared", "spills", "case"]
    assert re.fullmatch(r" +[1-9]\d* +4 +0  w8a8 n=1 k=64: quantizer", row) and total == "1 passed, 0 failed"


def test_check_runs_in_a_worker(sweep):
    assert sweep("--check", *QUANTIZERS, "--sample", "2", "--workers", "1")[-1] == "2 passed, 0 failed"


def test_an_empty_sweep_fails(sweep):
    assert sweep("--check", "--match", "nothing", status=1)[-1] == "0 passed, 0 failed"
    assert sweep("--list", "--sample", "0", status=1) == ["the sweep is empty"]


def test_a_failure_prints_the_command_that_repeats_it(sweep, monkeypatch):
    monkeypatch.setattr(check.Checker, "__call__", lambda self, case: "bad" if case.problem.k == 37 else None)
    lines = sweep("--check", "--emulate", *QUANTIZERS, "--seed", "7", "--workers", "0", status=1)
    assert lines[1] == "FAILED: bad" and re.fullmatch(r"[1-9]\d* passed, 1 failed", lines[3])
    python, dash_m, module, *arguments = shlex.split(lines[2])
    assert (python, dash_m, module) == ("python", "-m", "generators") and "7" in arguments
    assert sweep(*arguments, "--workers", "0", status=1)[1:] == [*lines[1:3], "0 passed, 1 failed"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--shard", "3/2"], "must be I/N"),
        (["--sample", "-1"], "whole number"),
        (["--match", "("], "regular expression"),
        (["--arch", "sm_75"], "arch must be one of"),
        (["--case", "w8a8"], "as --list prints it"),
        (["--case", "w8a8 n=8 k=8: mma tokens=0"], "has no kernel"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["w8a8"], arguments)
    assert complaint in capsys.readouterr().err


def misbehave(job):
    if job == "raise":
        raise RuntimeError("a fault")
    if job == "die":
        os._exit(3)
    if job == "hang":
        signal.pause()


def test_workers_outlive_a_fault_and_a_crash():
    outcomes = dict(workers.run_all(misbehave, ["raise", "a", "die", "b"], workers=1, timeout=60))
    assert outcomes == {
        "raise": "RuntimeError: a fault",
        "a": None,
        "die": "its worker died",
        "b": None,
    }


def test_workers_outlive_a_hang():
    # A worker's first job has time to start up, so only the second meets this limit.
    outcomes = dict(workers.run_all(misbehave, ["a", "hang", "b"], workers=1, timeout=0.1))
    assert outcomes["a"] is None and "hangs" in outcomes["hang"] and outcomes["b"] is None


def test_the_scale_layout_cases():
    cases = list(generators.enumerate_sf_layout())
    assert len(set(cases)) == 54 and (4097, 7296, False, 4) in cases
    grouped = list(generators.enumerate_k_grouped_sf_layout())
    assert max(groups for *_, groups in grouped) == 128
    for _, ks, groups in grouped:
        assert len(ks) == groups and all(k > 0 and k % 128 == 0 for k in ks)
        assert groups == 1 or len(set(ks)) > 1
