"""`python -m kgen`: demo, info and cache."""

import os
import re

import pytest
import torch

from kgen.__main__ import main
from kgen.jit import cache, entry, nvrtc, probe
from tests.sandbox import empty_cache, tiny

H100 = probe.Card("H100", 9, 0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


@pytest.fixture
def run(capsys):
    def command(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return command


def test_without_a_gpu_the_demo_compiles_and_says_that_it_launched_nothing(run, monkeypatch, folder):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, output = run("demo", "--scheme", "w8a16", "--shape", "88x256")
    assert status == 0 and "sm_90a, but nothing was launched" in output and "time" not in output
    assert 0 < float(re.search(r"([\d.]+)% from the unquantized", output)[1]) < 2
    assert len(list(folder.glob("*.nvrtc*"))) == 1


@pytest.mark.gpu
def test_the_demo_prints_the_error_and_the_time_beside_bf16(run):
    status, output = run("demo")
    assert status == 0 and re.search(r"[\d.]+ us, against [\d.]+ us in bf16", output)
    assert float(re.search(r"([\d.]+)% from the reference", output)[1]) < 1


def test_the_demo_refuses_a_bad_shape_in_one_line(run):
    assert run("demo", "--shape", "8x0") == (2, "error: k must be from 1 to 131071; got 0\n")


def test_info_describes_this_machine(run, folder):
    cache.cubin(tiny())
    status, output = run("info")
    major, minor = nvrtc.version()
    assert status == 0, output
    assert re.search(rf"NVRTC +{major}\.{minor}, /.*libnvrtc", output)
    assert f"{folder}: 1 for sm_90a from NVRTC {major}" in output
    assert not torch.cuda.is_available() or torch.cuda.get_device_name(0) in output


@pytest.mark.parametrize(
    ("machine", "torch_cuda", "settings", "problem"),
    [
        (probe.Machine(12040, [H100]), "12.8", {}, r"NVRTC 13\..*12\.4 driver.*pip install"),
        (probe.Machine(12040, [H100]), "13.0", {}, r"torch is built for CUDA 13\.0.*update the driver"),
        (probe.Machine(12040, [H100]), "12.8", {}, "1 cached kernels.*KGEN_NVRTC=12"),
        (probe.Machine(13000, [H100]), None, {}, "install a CUDA build"),
        (probe.Machine(13000, [probe.Card("T4", 7, 5)]), "13.0", {}, r"compute capability 7\.5"),
        (probe.Machine(13000, trouble="CUDA_ERROR_NO_DEVICE"), "13.0", {}, "NO_DEVICE.*CUDA_VISIBLE_DEVICES"),
        (probe.Machine(13000, [probe.Card("L4", 8, 9)]), "13.0", {"KGEN_NO_COMPILE": "1"}, "--arch sm_89"),
        (probe.Machine(), None, {"KGEN_READONLY_CACHES": "absent"}, "absent is not a folder"),
        (probe.Machine(), None, {"KGEN_CACHE_DIR": "/dev/null/kgen"}, "set KGEN_CACHE_DIR"),
        (probe.Machine(), None, {"KGEN_NVRTC": "new"}, "KGEN_NVRTC must be"),
    ],
)
def test_info_names_a_mismatch_and_its_cure(run, monkeypatch, folder, machine, torch_cuda, settings, problem):
    entry.write(folder, entry.Entry("0" * 40, "k", "sm_90a", "", nvrtc.Compiled(b"", "", (13, 0))))
    monkeypatch.setattr(probe, "machine", lambda: machine)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    newest = nvrtc._library([13])
    monkeypatch.setattr(nvrtc, "_library", lambda majors: newest)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    status, output = run("info")
    assert status == 1 and re.search(f"problem .*{problem}", output), output


def test_cache_lists_verifies_and_prunes_only_its_own_files(run, folder):
    assert run("cache") == (0, f"{folder}:\n0 kernels, 0.0 MB, 0 damaged\n")
    for value in (2, 3, 4):
        cache.cubin(tiny(value))
    kept, old, damaged = (next(folder.glob(entry.key_of(tiny(value)) + "*")) for value in (2, 3, 4))
    assert all(f"times_{value}" in run("cache", "list")[1] for value in (2, 3, 4))
    assert run("cache", "verify")[0] == 0

    damaged.write_bytes(b"")
    status, output = run("cache", "verify")
    assert status == 1 and damaged.name in output
    foreign, abandoned, held = (
        folder / name for name in ("notes.tmp", "a" * 40 + ".lock", "b" * 40 + ".lock")
    )
    for path in (foreign, abandoned, held):
        path.touch()
    for path in (foreign, abandoned, old):
        os.utime(path, (0, 0))
    assert run("cache", "prune")[0] == 0
    assert set(folder.iterdir()) == {kept, old, foreign, held}
    assert run("cache", "prune", "--older-than", 30, "--cache-dir", folder)[0] == 0
    assert set(folder.iterdir()) == {kept, foreign, held}


def test_prune_leaves_read_only_caches_alone(run, folder, tmp_path, monkeypatch):
    cache.cubin(tiny())
    monkeypatch.setenv("KGEN_READONLY_CACHES", str(folder.rename(tmp_path / "layer")))
    assert run("cache", "prune", "--older-than", 0)[0] == 0
    assert "times_2" in run("cache")[1]


@pytest.mark.parametrize(
    "flags", ["list --older-than 3", "prune --older-than -1", "verify --cache-dir absent"]
)
def test_cache_refuses_flags_that_make_no_sense(run, flags):
    status, output = run("cache", *flags.split())
    assert status == 2 and flags.split()[1] in output
