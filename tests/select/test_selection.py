"""Tuning tables: how they are read, which one wins, and what they do to a layer's set of kernels."""

import json
import os
from dataclasses import replace
from itertools import pairwise

import pytest

import kgen
from kgen.kernels import space
from kgen.kernels.epilogues import gated
from kgen.kernels.problem import Problem
from kgen.select import cost, dispatch, tables

LAYER = Problem(kgen.Format("w8a8"), 1000, 2048, "sm_90a")
KEY, FLOATS_KEY = tables.key_of(LAYER, False), tables.key_of(LAYER, True)
SMS = 132


def slowest(m, floats=False, rank=1):
    """A kernel that the cost model would not choose."""
    return dispatch.ranked(LAYER, m, floats)[-rank]


def text_of(layers, version=1):
    return json.dumps({"version": version, "layers": layers}, indent=1)


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Names files in KGEN_TABLES, given each one's layers or bytes."""

    def use(*contents):
        paths = [tmp_path / f"my table {number}.json" for number in range(len(contents))]
        for path, content in zip(paths, contents):
            path.write_bytes(content if isinstance(content, bytes) else text_of(content).encode())
        monkeypatch.setenv("KGEN_TABLES", os.pathsep.join(map(str, paths)))

    return use


def chosen(m, floats=False):
    return dispatch.dispatch_table(LAYER, floats).choose(m, SMS)


@pytest.mark.parametrize(
    "points",
    [(), (5, 100), range(1, 10), range(1, 30), range(100, 1600, 100), [1 << bits for bits in range(25)]],
    ids=str,
)
def test_ten_kernels_cover_every_m_whatever_a_table_holds(use, points):
    use({KEY: {m: slowest(min(m, 4096), rank=rank).tiling for rank, m in enumerate(points, 1)}})
    counts = sorted({*range(1, 300), *range(300, 5000, 41), *points, 1 << 24})
    for floats in False, True:
        dispatch_table = dispatch.dispatch_table(LAYER, floats)
        used = {dispatch_table.choose(m, sms) for m in counts for sms in (16, SMS)}
        assert len(used) <= 10 and used <= set(dispatch.all_kernels(LAYER))


@pytest.mark.parametrize("points", [(1, 2, 3, 4), range(1, 30), range(100, 1600, 100)], ids=str)
def test_crowded_points_leave_no_run_of_m_without_a_kernel_near_it(use, points):
    use({KEY: {m: slowest(m).tiling for m in points}})
    assert (
        max(above / below for below, above in pairwise(dispatch.dispatch_table(LAYER, False)._m_buckets)) <= 8
    )


def test_tuned_points_displace_the_cost_models(use):
    points = 1, 2, 3, 4, 100, 16384
    use({KEY: {m: slowest(m).tiling for m in points}})
    assert [chosen(m) for m in points] == [slowest(m) for m in points]


def test_an_anchor_that_was_not_measured_may_run_on_a_smaller_tile():
    """Or the token after it would, and take half the time."""
    layer = Problem(kgen.Format("w4a16"), 32, 4096, "sm_90a")
    dispatch_table = dispatch.dispatch_table(layer, False)
    for m in space.M_BUCKETS[:-1]:
        at, past = (cost.estimate(dispatch_table.choose(each, SMS), each, SMS) for each in (m, m + 1))
        assert at < 1.15 * past


def test_an_earlier_table_wins_for_both_kinds_of_input(use):
    first, later, fused = (
        slowest(1),
        slowest(1, rank=2),
        next(spec for spec in space.specs(LAYER) if spec.takes_floats),
    )
    use({KEY: {1: first.tiling}}, {KEY: {1: later.tiling, 8: later.tiling}, FLOATS_KEY: {1: fused.tiling}})
    assert (chosen(1), chosen(1, floats=True), chosen(8)) == (first, first, later)


def test_only_floats_get_a_kernel_that_quantizes(use):
    fused = next(spec for spec in space.specs(LAYER) if spec.takes_floats)
    use({KEY: {1: slowest(1).tiling, 8: fused.tiling}, FLOATS_KEY: {1: fused.tiling}})
    assert (chosen(1), chosen(1, floats=True)) == (slowest(1), fused)
    assert chosen(8) == dispatch.ranked(LAYER, 8, False)[0]


@pytest.mark.parametrize(
    "tiling",
    [
        "",
        "tcgen05 tokens=8",
        "mma tokens=8",
        "mma tokens=8 row_tiles=1 warps_n=0 warps_k=1 depth=1",
        "mma tokens=8 row_tiles=1 warps_n=1 warps_k=1 depth=1 fused=-1",
        "wgmma_rs warpgroups=1 row_tiles=1 columns=8",
    ],
)
def test_an_entry_that_the_layer_cannot_use_is_passed_over(use, tiling):
    use({KEY: {8: tiling}})
    assert chosen(8, floats=True) == dispatch.ranked(LAYER, 8, True)[0]


def test_an_entry_whose_tile_has_no_registers_to_promote_in_is_still_used(use):
    layer = Problem(kgen.Format("w3a16"), 1000, 2048, "sm_90a")
    tiling = "wgmma_rs warpgroups=2 row_tiles=1 columns=16 split=2 pair=1 blocks=1 resident=2 staging=0"
    use({tables.key_of(layer, False): {16: tiling}})
    assert dispatch.dispatch_table(layer, False).choose(16, SMS).tiling == tiling


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_is_read(use, encoding):
    use(text_of({KEY: {8: slowest(8).tiling}}).replace("\n", "\r\n").encode(encoding))
    assert chosen(8) == slowest(8)


def test_a_tables_path_may_start_at_home(use, tmp_path, monkeypatch):
    use({KEY: {8: slowest(8).tiling}})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KGEN_TABLES", f"{os.pathsep}~/my table 0.json")
    assert chosen(8) == slowest(8)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        (text_of({KEY: {}})[:-3], "not valid JSON"),
        ("[]", "JSON object"),
        (text_of({}, version=2), "version 1; got 2"),
        (text_of([]), '"layers"'),
        (text_of({KEY: ["mma"]}), f"{KEY}.* got \\['mma'\\]"),
        *((text_of({KEY: {m: "mma"}}), f"{KEY}.* got '{m[:9]}") for m in ("0", "1.5", "one", "9" * 400)),
        (text_of({KEY: {8: None}}), "got '8': None"),
    ],
    ids=lambda text: text[-12:],
)
def test_a_damaged_table_is_named_with_the_cause(use, text, cause):
    use(text.encode())
    with pytest.raises(kgen.KgenError, match=cause) as raised:
        kgen.get_kernel("w8a8", 3, LAYER.n, LAYER.k, arch=LAYER.arch)
    assert "KGEN_TABLES" in str(raised.value) and "my table 0.json" in str(raised.value)


def test_a_missing_table_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_TABLES", str(tmp_path / "gone.json"))
    with pytest.raises(kgen.KgenError, match="KGEN_TABLES: cannot read .*gone.json"):
        chosen(1)


@pytest.mark.parametrize(("handicap", "wins"), [(1.02, True), (1.2, False)])
def test_what_won_on_a_near_layer_decides_a_close_call(monkeypatch, handicap, wins):
    near = Problem(kgen.Format("w4a16"), 6144 + 128, 4096, "sm_90a")
    winner = next(iter(dispatch.neighbours(near, 16, dispatch.ranked(near, 16, False))))
    assert winner.tiling == tables.points(replace(near, n=6144), False)[16]
    monkeypatch.setattr(dispatch, "neighbours", lambda *_: {winner: 0.0})
    monkeypatch.setattr(dispatch, "estimate", lambda spec, *_: handicap if spec == winner else 1.0)
    assert (dispatch.DispatchTable(near, False)._pick(16) == winner) == wins


def test_a_gated_layers_own_entry_wins_and_informs_no_other_layer():
    layer = Problem(kgen.Format("fp8"), 28672, 4096, "sm_90a", epilogue=gated("silu"))
    tiling = tables.points(layer, False)[1]
    assert dispatch.dispatch_table(layer, False).choose(1, SMS).tiling == tiling
    assert (0, tiling) not in tables.nearest(layer, 1)


def test_a_users_table_changes_no_kernel_of_another_layer(use):
    beside = replace(LAYER, n=LAYER.n + 8)
    candidates = dispatch.ranked(beside, 16, False)
    before = dispatch.neighbours(beside, 16, candidates)
    use({KEY: {16: slowest(16).tiling}})
    assert before and dispatch.neighbours(beside, 16, candidates) == before


def test_a_kernel_that_was_measured_at_the_last_bucket_takes_every_longer_prompt(use):
    use({KEY: {4096: slowest(4096).tiling}})
    assert {chosen(m) for m in (4096, 4097, 20000, 1 << 24)} == {slowest(4096)} != {chosen(4000)}


def test_buckets_that_share_a_kernel_leave_their_places_to_prompts(use):
    def kernels_for_prompts(ranks):
        tuned = {m: slowest(1, rank=rank) for m, rank in zip(space.M_BUCKETS, ranks)}
        use({KEY: {m: spec.tiling for m, spec in tuned.items()}})
        dispatch._dispatch_table.cache_clear(), tables._tables.cache_clear()
        return {chosen(m) for m in range(257, 8192, 32)} - set(tuned.values())

    assert not kernels_for_prompts(range(1, 11))
    assert len(kernels_for_prompts([1, 1, 1, *range(2, 9)])) == 2


def test_prompts_of_every_length_are_weighed_a_run_at_a_time(monkeypatch):
    dispatch_table, weighed, estimate = dispatch.DispatchTable(LAYER, False), set(), dispatch.estimate
    dispatch_table.up_to(1024)
    monkeypatch.setattr(dispatch, "estimate", lambda spec, m, sms: weighed.add(m) or estimate(spec, m, sms))
    for m in range(513, 1025):
        dispatch_table.choose(m, SMS)
    assert weighed == set(range(544, 1025, 32))
    for m in 16385, 100_000, 1 << 24:
        dispatch_table.choose(m, SMS)
    assert max(weighed) == 16384
