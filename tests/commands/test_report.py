"""`python -m kgen report`."""

import re

import pytest
import torch

from kgen.__main__ import main
from kgen.commands import report
from kgen.runtime.devices import required_gpu
from kgen.tuning import comparison
from tests.mock_driver import mocked


@pytest.fixture
def run(capsys):
    def command(arguments):
        return main(["report", *arguments.split()]), "".join(capsys.readouterr())

    return command


@pytest.fixture
def measuring(monkeypatch):
    """An sm_86 on which each M gives an error, or raises one."""

    def install(outcomes, usable=True):
        class Scripted:
            def __init__(self, problem):
                pass

            def measured(self, m):
                if isinstance(outcomes[m], Exception):
                    raise outcomes[m]
                return comparison.Measured(outcomes[m], 10.0, 25.0)

        monkeypatch.setattr(comparison, "Comparison", Scripted)
        monkeypatch.setattr(comparison, "is_usable", lambda: usable)

    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    monkeypatch.setattr(report, "_gpu", lambda: required_gpu("cpu"))
    with mocked(capabilities=[(8, 6)], sm_count=82):
        yield install


@pytest.mark.gpu
def test_it_checks_and_times_this_gpu(run):
    status, output = run("--scheme w4a16 --scheme w4a4 --shape 1000x2048 -m 1 -m 300")
    assert status == 0 and torch.cuda.get_device_name() in output and "4 passed, 0 failed" in output
    assert len(re.findall(r"1000x2048 +\d+ +0\.\d\d% +[\d.]+ +[\d.]+ +[\d.]+x", output)) == 4


def test_it_leaves_out_the_schemes_that_a_card_cannot_run(run, measuring):
    measuring({1: 0.002})
    status, output = run("-m 1")
    assert status == 0 and output.startswith("```\nkgen") and output.endswith(" 0 failed\n```\n")
    assert "RTX 3090" in output and re.search(r"\nfp8a16 .* 0\.20% +10\.0 +25\.0 +2\.50x  mma", output)
    assert "\nfp8 " not in output


@pytest.mark.parametrize(
    ("usable", "summary"), [(True, "2 passed, 3 failed\n"), (False, "1 passed, 3 failed, 1 not run\n")]
)
def test_wrong_results_and_faults_are_named(run, measuring, usable, summary):
    measuring({1: 0.0, 2: 0.05, 3: float("nan"), 4: RuntimeError("illegal address"), 5: 0.0}, usable)
    status, output = run("--scheme w4a16 -m 1 -m 2 -m 3 -m 4 -m 5")
    assert status == 1 and output.count("WRONG") == 2 and summary in output
    assert re.search("FAILED mma .*: illegal address", output)


def test_without_a_gpu_it_still_describes_the_machine(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, output = run("")
    assert status == 2 and "NVRTC" in output and "error: PyTorch sees no GPU" in output


@pytest.mark.parametrize("arguments", ["-m 0", "--shape 8x64x64", "--scheme w9a9"])
def test_a_bad_argument_is_one_line(run, arguments):
    status, output = run(arguments)
    assert status == 2 and output.startswith("error: ") and output.count("\n") == 1
