"""kgen on a machine that has only wheels: no checkout, no toolkit and no C++ compiler."""

import shutil
import zipfile
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from kgen.formats import Format
from kgen.jit import jobs, nvrtc
from kgen.jit.program import ARCHITECTURES, capability
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.kernels.steps import Input, steps
from kgen.select import dispatch
from tests.sandbox import ROOT, empty_cache, python

BARE = dict.fromkeys(("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH"), "")
# What the Linux wheels of torch on PyPI require, from their metadata.
NVRTC_PINNED_BY_TORCH = {"2.7": "12.6.77", "2.8": "12.8.93", "2.9": "12.8.93", "2.10": "12.8.93"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


@pytest.mark.skipif(not any(distributions(name="pip")), reason="needs pip")
def test_a_wheel_holds_the_package_alone_and_runs_the_demo_elsewhere(tmp_path, folder):
    pytest.importorskip("setuptools", "70.1")
    litter = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info", "shared", "venv")
    checkout, site = shutil.copytree(ROOT, tmp_path / "checkout", ignore=litter), tmp_path / "site"
    package = {str(path.relative_to(checkout)) for path in (checkout / "kgen").rglob("*") if path.is_file()}
    offline = "--no-deps", "--no-index", "--no-cache-dir"
    python("-m", "pip", "wheel", *offline, "--no-build-isolation", "-w", tmp_path, checkout, PYTHONPATH=None)
    (wheel,) = tmp_path.glob("kgen_kernels-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package

    python("-m", "pip", "install", *offline, "--target", site, wheel, PYTHONPATH=None)
    elsewhere = {"cwd": tmp_path, "PYTHONPATH": site} | BARE
    assert python("-c", "import kgen; print(kgen.__file__)", **elsewhere).startswith(str(site))
    assert "from the unquantized layer" in python("-m", "kgen", "demo", "--shape", "512x1024", **elsewhere)
    assert list(folder.glob("*.nvrtc*"))


@pytest.fixture
def lowest():
    """Each dependency's lower bound, or None."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    return {
        each.name: next((bound.version for bound in each.specifier if bound.operator == ">="), None)
        for each in map(Requirement, project["dependencies"])
    }


def test_every_dependency_has_a_lower_bound(lowest):
    assert [name for name, version in lowest.items() if version is None] == []


def test_the_lowest_torch_installs_beside_the_lowest_nvrtc(lowest):
    assert NVRTC_PINNED_BY_TORCH[lowest["torch"]] == lowest["nvidia-cuda-nvrtc-cu12"]


def test_the_lowest_safetensors_has_fp8(lowest):
    assert Version(lowest["safetensors"]) >= Version("0.4.2")  # 0.4.1 has no size for float8_e4m3fn


@pytest.mark.parametrize("major", sorted(nvrtc.installed()))
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_family_compiles_from_the_wheel_alone_without_spills(arch, major, monkeypatch):
    for name, value in (BARE | {"KGEN_NVRTC": str(major)}).items():
        monkeypatch.setenv(name, value)
    schemes = ["w4a4", "w2a8", "w8a8", "w3a16", *(["fp8"] if capability(arch) >= 89 else [])]
    dispatch_tables = [
        dispatch.dispatch_table(Problem(Format(scheme), 4096, 4096, arch), True) for scheme in schemes
    ]
    specs = [dispatch_table.choose(m, 132) for dispatch_table in dispatch_tables for m in (1, 4096)]
    results = jobs.compile_all(render(kernel) for spec in specs for kernel in steps(spec, Input(floats=True)))
    assert [result.failure for result in results if result.failure] == []
    assert [result.program.name for result in results if result.spill_bytes] == []
