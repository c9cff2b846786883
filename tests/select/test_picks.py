"""The cost model's picks in the cache: a later start ranks nothing, and never takes another layer's."""

import json
import shutil
from dataclasses import replace

import pytest

import kgen
from kgen import prebuild
from kgen.__main__ import main
from kgen.formats.weights.borrowed import laid_out
from kgen.kernels import space
from kgen.kernels.problem import Problem
from kgen.select import dispatch, picks, tables
from tests.sandbox import ROOT, empty_cache, python, snapshot

LAYER = Problem(kgen.Format("w8a8"), 72, 384, "sm_90a")
PREBUILD = ["--scheme=w8a8", "--shape=72x384", "--arch=sm_90a", "--max-m=1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


@pytest.fixture
def rankings(monkeypatch):
    """The token counts for which candidates are ranked."""
    seen, ranked = [], dispatch.ranked
    monkeypatch.setattr(
        dispatch, "ranked", lambda layer, m, floats: seen.append(m) or ranked(layer, m, floats)
    )
    return seen


def start(counts=space.M_BUCKETS, layer=LAYER, floats=True):
    """What a new process chooses."""
    dispatch_table = dispatch.DispatchTable(layer, floats)
    return [dispatch_table.choose(m, 132) for m in counts]


def test_a_second_start_chooses_the_same_and_neither_ranks_nor_writes(folder, rankings):
    first, before = start(), snapshot(folder)
    assert sorted(rankings) == sorted([*space.M_BUCKETS, 2048])
    rankings.clear()
    assert start() == first
    assert rankings == [] and snapshot(folder) == before


def test_that_prompts_need_no_kernel_of_their_own_is_kept_too(rankings, monkeypatch):
    monkeypatch.setattr(dispatch.prompts, "cover", lambda *_: [])
    first = start([3000])
    rankings.clear()
    assert start([3000]) == first and rankings == []


def test_the_picks_of_several_processes_add_up(rankings):
    wide = replace(LAYER, n=8200)
    few, many = dispatch.DispatchTable(wide, True), dispatch.DispatchTable(wide, True)
    few.choose(1, 132), many.choose(4096, 132), few.choose(8, 132)
    rankings.clear()
    start([1, 8, 4096], wide)
    assert rankings == []


def test_prebuild_leaves_its_picks_with_its_kernels(folder, tmp_path, monkeypatch, rankings):
    target = tmp_path / "image"
    assert prebuild.main([*PREBUILD, f"--cache-dir={target}", "--dry-run"]) == 0
    assert not target.exists()
    assert prebuild.main([*PREBUILD, f"--cache-dir={target}"]) == 0
    monkeypatch.setenv("KGEN_READONLY_CACHES", str(target))
    rankings.clear()
    start([1]), start([1], floats=False)
    assert rankings == [] and not folder.exists()


@pytest.mark.parametrize(
    "other",
    [
        {"floats": False},
        {"layer": replace(LAYER, k=512)},
        {"layer": replace(LAYER, arch="sm_80")},
        {"layer": replace(LAYER, out_dtype="f32")},
        {"layer": replace(LAYER, weights=laid_out(LAYER.format, "rows"))},
    ],
)
def test_another_layer_or_input_is_ranked_for_itself(rankings, other):
    start([1]), start([1], **other)
    assert rankings == [1, 1]


def test_a_table_overrules_picks_and_those_that_inherit_from_them(tmp_path, monkeypatch, rankings):
    start([8])
    tuned = dispatch.ranked(LAYER, 1, False)[-1]
    table = {"version": 1, "layers": {tables.key_of(LAYER, False): {1: tuned.tiling}}}
    (tmp_path / "table.json").write_text(json.dumps(table))
    monkeypatch.setenv("KGEN_TABLES", str(tmp_path / "table.json"))
    rankings.clear()
    assert start([1, 8])[0] == tuned
    assert rankings == [8]


@pytest.mark.parametrize(
    "edited", ["kernels/space.py", "select/data/cost_weights.json", "select/data/sm_90a.json"]
)
def test_a_copy_of_kgen_shares_picks_until_it_is_edited(folder, tmp_path, edited):
    start([1])
    copy = shutil.copytree(ROOT / "kgen", tmp_path / "venv/kgen", copy_function=shutil.copyfile)
    script = "import kgen; kgen.get_kernel('w8a8', 1, 72, 384, arch='sm_90a')"
    for files in (1, 2):
        python("-c", script, cwd=copy.parent, PYTHONPATH=copy.parent)
        assert len(list(folder.glob("*.picks"))) == files
        (copy / edited).write_text((copy / edited).read_text() + "\n")


@pytest.mark.parametrize("fault", ["empty", "edited", "renamed"])
def test_damaged_picks_are_reported_and_made_again(folder, rankings, capsys, fault):
    first = start([1])
    (path,) = folder.iterdir()
    sound = path.read_bytes()
    start([1], floats=False)
    (other,) = set(folder.iterdir()) - {path}
    damage = {"empty": b"", "edited": sound.replace(b"depth=", b"depth=0"), "renamed": other.read_bytes()}
    path.write_bytes(damage[fault])
    assert main(["cache", "verify"]) == 1 and path.name in capsys.readouterr().out
    assert start([1]) == first and rankings == [1, 1, 1]
    assert path.read_bytes() == sound and main(["cache", "verify"]) == 0


def test_prune_takes_picks_as_it_takes_kernels(folder):
    start([1]), start([1], floats=False)
    damaged, sound = folder.iterdir()
    damaged.write_bytes(b"")
    assert main(["cache", "prune"]) == 0 and list(folder.iterdir()) == [sound]
    assert picks.read(sound).keys() == {1}
    assert main(["cache", "prune", "--older-than=0"]) == 0 and list(folder.iterdir()) == []


def test_picks_that_cannot_be_kept_cost_only_time(folder, monkeypatch):
    with monkeypatch.context() as serving:
        serving.setenv("KGEN_NO_COMPILE", "1")
        first = start([1])
    assert not folder.exists()
    folder.write_text("mine")
    assert start([1]) == first and folder.read_text() == "mine"
