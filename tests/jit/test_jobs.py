import signal
import sys
import time
from dataclasses import replace

import pytest

from kgen.errors import ArgumentError
from kgen.jit import cache, entry, jobs
from tests.sandbox import TINY, empty_cache, needs_both_compilers, snapshot, start, tiny


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


def test_results_come_in_order_and_a_second_run_compiles_nothing(folder, monkeypatch, capsys):
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")  # as in an image that builds and then serves
    programs = [tiny(2), tiny(3), tiny(2), tiny(4)]
    first = jobs.compile_all(programs, jobs=2)
    assert [result.program for result in first] == programs
    assert all(result.registers and not result.failure and not result.was_cached for result in first)
    assert "3/3" in capsys.readouterr().err
    before = snapshot(folder)
    assert jobs.compile_all(programs) == [replace(result, was_cached=True) for result in first]
    assert snapshot(folder) == before
    assert cache.cubin(tiny(4)).startswith(b"\x7fELF")


def test_a_failure_names_its_kernel_and_stops_no_other():
    good, bad, later = jobs.compile_all([tiny(2), tiny("oops"), tiny(3)], jobs=1)
    assert "times_oops" in bad.failure and "is undefined" in bad.failure
    assert good.failure is later.failure is None


def test_a_worker_that_dies_costs_one_kernel(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from kgen.jit import nvrtc\n"
        "real = nvrtc.compile_program\n"
        "nvrtc.compile_program = lambda p, v: os._exit(9) if p.name == 'times_3' else real(p, v)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    first, fatal, last = jobs.compile_all([tiny(2), tiny(3), tiny(4)], jobs=1)
    assert "the compiler stopped on times_3" in fatal.failure
    assert first.failure is last.failure is None


def test_an_interrupted_run_resumes(folder):
    # The second kernel's lock is held, so the run is certain to be cut off there.
    # A shell's background jobs inherit an ignored SIGINT.
    script = TINY + "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += f"from kgen.jit import jobs\njobs.compile_all([tiny, {tiny(3)!r}], jobs=1)"
    with cache.turn_to_compile(folder, entry.key_of(tiny(3))), start("-c", script) as child:
        while child.poll() is None and not list(folder.glob("*.nvrtc*")):
            time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.stderr.read()
    results = jobs.compile_all([tiny(2), tiny(3)])
    assert [(result.was_cached, result.failure) for result in results] == [(True, None), (False, None)]


def test_names_and_paths_stay_data(tmp_path, monkeypatch):
    awkward = "a b$c: 'd\"; #e"
    (tmp_path / awkward).symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(tmp_path / awkward))
    target = tmp_path / f"{awkward}\nf"
    (result,) = jobs.compile_all([replace(tiny(), name=f"../{awkward}\nbuild x: y")], cache_dir=target)
    assert result.failure is None
    assert [bool(entry.ENTRY_NAME.fullmatch(path.name)) for path in target.iterdir()] == [True]


@needs_both_compilers
def test_an_old_driver_gets_nvrtc_12_whatever_this_process_loaded(folder):
    cache.cubin(tiny())
    (result,) = jobs.compile_all([tiny()], driver_version=12080)
    assert not result.was_cached
    assert sorted(path.suffix for path in folder.iterdir()) == [".nvrtc12", ".nvrtc13"]


def test_an_unwritable_folder_is_refused_before_any_work(folder):
    folder.write_text("a file")
    with pytest.raises(ArgumentError, match="cannot write to the cache folder"):
        jobs.compile_all([tiny()])
