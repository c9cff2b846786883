"""JSON that Python's parser chokes on gets an error that names its file."""

import json

import pytest
import torch

import kgen
from kgen import prebuild
from kgen.tuning.journal import Journal

HOSTILE = {
    "deep": ("[" * 100_000 + "]" * 100_000, "nest at most 100"),
    "nearly too deep": ("[" * 900 + "]" * 900, "nest at most 100"),
    "long integer": ("9" * 5000, "at most 100 digits"),
    "nearly too long": ("9" * 4000, "at most 100 digits"),
}
each_value = pytest.mark.parametrize(("value", "limit"), HOSTILE.values(), ids=HOSTILE)


@each_value
def test_in_a_manifest(value, limit, tmp_path, capsys):
    path = tmp_path / "used.jsonl"
    path.write_text(f'{{"version": 1, "scheme": "w4a4", "n": {value}, "k": 64, "arch": "sm_80"}}')
    assert prebuild.main(["--manifest", str(path), "--dry-run"]) == 2
    assert f"{path} must" in (error := capsys.readouterr().err) and limit in error


@each_value
def test_in_a_table(value, limit, tmp_path, monkeypatch):
    path = tmp_path / "table.json"
    path.write_text(f'{{"version": {value}, "layers": {{}}}}')
    monkeypatch.setenv("KGEN_TABLES", str(path))
    with pytest.raises(kgen.KgenError, match=f"table.json must .*{limit}"):
        kgen.get_kernel("w8a8", 1, 24, 96, arch="sm_80")


@each_value
def test_in_a_weights_header(value, limit):
    state = kgen.quantize(torch.ones(4, 8), "w8a8").state_dict()
    text = f'{{"version": 1, "scheme": "w8a8", "options": {{}}, "shape": [4, {value}]}}'
    state["header"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    with pytest.raises(kgen.KgenError, match=f"header.*{limit}"):
        kgen.Weight.from_state_dict(state)


@each_value
def test_in_a_tuners_journal(value, limit, tmp_path):
    path = tmp_path / "journal"
    Journal(path, "card").note_time(("layer", 1), "tiling", 2.5)
    path.write_text(value + "\n" + path.read_text())
    assert Journal(path, "card").best(("layer", 1)) == "tiling"


def test_a_tiling_with_an_enormous_option_is_passed_over(tmp_path, monkeypatch):
    usual = kgen.get_kernel("w4a16", 1, 24, 96, arch="sm_80").spec
    tiling = f"mma tokens=1 row_tiles=1 warps_n=1 warps_k=1 depth={'9' * 400} fused=0"
    path = tmp_path / "table.json"
    path.write_text(json.dumps({"version": 1, "layers": {"sm_80 w4a16_24x96": {"1": tiling}}}))
    monkeypatch.setenv("KGEN_TABLES", str(path))
    assert kgen.get_kernel("w4a16", 0, 24, 96, arch="sm_80", out_dtype="float16").spec.tiling == usual.tiling
