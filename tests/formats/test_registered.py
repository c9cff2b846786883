"""A format from another package: the one in docs/adding-a-format.md, built from that page."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kgen
from kgen.formats import LevelFormat
from tests.sandbox import ROOT, python

PAGE = (ROOT / "docs/adding-a-format.md").read_text(encoding="utf-8")

USE = """
import sys, torch, kgen
from safetensors.torch import save_file
from tests.emulator import emulated
weight, x = torch.randn(2, 40, 384), torch.randn(5, 384, dtype=torch.bfloat16)
w = kgen.quantize(weight[0], "t2a16", group_size=32)
assert (w.dequantize() - weight[0]).norm() < 0.37 * weight[0].norm()
joined = kgen.Weight.cat([w.shard(0, 0, 7), w.shard(0, 7, 40)])
with emulated():
    y = kgen.linear(x, kgen.Weight.from_state_dict(joined.state_dict()), out_dtype=torch.float32)
torch.testing.assert_close(y, x.float() @ w.dequantize().T, rtol=1e-3, atol=1e-3)
save_file(kgen.quantize(weight, "t2a16").state_dict(), sys.argv[1])
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the package."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    files = re.findall(r"```\w+\n(?:#|//) (\S+)\n(.*?)```", PAGE, re.DOTALL)
    assert sorted(Path(name).suffix for name, _ in files) == [".cuh", ".py", ".toml"]
    for name, text in files:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source
    )
    return {"PYTHONPATH": f"{ROOT}:{site}", "cwd": ROOT}


@pytest.mark.usefixtures("emulator")
def test_it_passes_its_sweep(installed):
    (arguments,) = re.findall(r"python (-m generators .*--check)", PAGE)
    passed, failed = re.findall(r"\d+", python(*arguments.split(), **installed).splitlines()[-1])
    assert int(passed) > 100 and failed == "0"


@pytest.mark.usefixtures("emulator")
def test_it_runs_and_saves_and_is_named_where_it_is_missing(installed, tmp_path):
    python("-c", USE, tmp_path / "saved", **installed)
    with pytest.raises(
        kgen.KgenError, match="got 't2a16'.*install that package or call kgen.register_format"
    ):
        kgen.Weight.from_state_dict(load_file(tmp_path / "saved"))


def test_it_records_prebuilds_and_serves_from_a_cache_with_no_torch(installed, tmp_path):
    ask = (
        "import sys, kgen; kgen.get_kernel('t2a16', 1, 64, 512, arch='sm_80'); print('torch' in sys.modules)"
    )
    python("-c", ask, KGEN_RECORD=tmp_path / "used", **installed)
    assert json.loads((tmp_path / "used").read_text())["scheme"] == "t2a16"
    own = installed | {"KGEN_CACHE_DIR": tmp_path / "cache"}
    python("-m", "kgen.prebuild", "--manifest", tmp_path / "used", "--max-m", "1", **own)
    assert python("-c", ask, KGEN_NO_COMPILE=1, **own) == "False\n"


SOUND = {"name": "other", "bits": 2, "decoder": "decoder.cuh"}


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ("w4a16", "must be a subclass"),
        (type("Nameless", (LevelFormat,), {}), "must set `name`"),
        (type("Twin", (LevelFormat,), SOUND | {"name": "nf4"}), "nf4 is registered already"),
        (type("Spaced", (LevelFormat,), SOUND | {"name": "a b"}), "lower-case words; got 'a b'"),
        (type("Odd", (LevelFormat,), SOUND | {"options": {"gain": (0.5,)}}), "lower-case words; got 0.5"),
        (type("Wide", (LevelFormat,), SOUND | {"bits": 9}), "from 1 to 8; got 9"),
    ],
)
def test_what_cannot_be_a_format_is_refused(format, cause):
    with pytest.raises(kgen.KgenError, match=cause):
        kgen.register_format(format)
    assert kgen.quantize(torch.ones(1, 8), "nf4").format == kgen.Format("nf4")
    with pytest.raises(kgen.KgenError, match="got 'other'"):
        kgen.Format("other")
