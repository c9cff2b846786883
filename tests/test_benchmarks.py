"""The benchmark's cases, its verdicts, and the expert adapters that can run without a peer."""

import importlib
import sys
from types import SimpleNamespace

import pytest

from kgen.compat import deep_gemm
from kgen.formats import Format
from kgen.layer import Layer
from kgen.runtime import tables
from tests.layers import normal
from tests.sandbox import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    names = "suite", "peers", "expert_peers", "verdict", "untuned"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


@pytest.fixture
def adapters(bench, device, monkeypatch):
    seeds = iter(range(100))
    monkeypatch.setattr(bench.peers, "normal", lambda *shape: normal(*shape, device=device, seed=next(seeds)))
    return bench.expert_peers


def write(path, rows):
    path.write_text("".join(",".join(map(str, [*case, variant, us])) + "\n" for case, variant, us in rows))
    return str(path)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "mxfp4"])
def test_each_expert_call_has_its_own_routing_and_a_wrong_one_is_caught(bench, adapters, scheme):
    [(_, calls)] = adapters.kgen(bench.suite.Case("experts4", scheme, 8, 32, 128), 3)
    assert len({tuple(call.args[2].tolist()) for call in calls}) == 3
    with pytest.raises(ArithmeticError, match="wrong answer"):
        adapters.ready(calls[1:], calls[0]().float(), adapters.PEER_TOLERANCE)


def test_deep_gemms_layouts_give_the_right_answer_through_its_drop_in(bench, adapters, monkeypatch):
    stand_in = SimpleNamespace(**vars(deep_gemm), set_pdl=lambda on: None)
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    variants = dict(adapters.deep_gemm(bench.suite.Case("experts4", "fp8", 5, 32, 128), 2))
    assert variants["deepgemm-masked"][0]().shape == (4, 128, 32)
    assert len(variants["deepgemm-contiguous-pdl"][0]()) % 128 == 0


def test_a_call_reads_only_the_experts_that_get_rows(bench):
    few, many = (bench.suite.Case("experts128", "fp8", m, 1536, 2048) for m in (1, 32768))
    assert (few.weight_bytes, many.weight_bytes) == (1536 * 2048, 128 * 1536 * 2048)


def test_no_table_holds_an_untuned_layer(bench):
    layers = {Layer(Format(case.scheme), case.n, case.k, "sm_90a") for case in bench.suite.SETS["untuned"]}
    assert len(layers) == 20
    assert not any(tables.points(layer, False) for layer in layers)


@pytest.mark.parametrize(
    ("goal", "peer", "float4", "verdict"),
    [
        ("experts", 11.1, 10, "PASS: 6/6"),
        ("experts", 10.9, 10, "FAIL: 3/6"),
        ("float4", 12, 11.9, "PASS: 5/5"),
        ("float4", 13, 12.1, "FAIL: 2/5"),
        ("float4", 9, 10, "FAIL: 3/5"),
    ],
)
def test_verdicts(bench, tmp_path, capsys, goal, peer, float4, verdict):
    cases = bench.suite.SETS[goal]
    rows = [(case, "kgen", float4 if case.scheme.endswith("4") else 10) for case in cases]
    times = write(tmp_path / "times.csv", rows + [(case, "humming", peer) for case in cases])
    with pytest.raises(SystemExit) as end:
        bench.verdict.main(goal, ROOT / "benchmarks/results/h200-floor.csv", times)
    assert verdict in capsys.readouterr().out
    assert end.value.code == verdict.startswith("FAIL")


@pytest.mark.parametrize(
    ("picks", "missed"),
    [
        ({8: 10, 9: 10.9, 24: 10.9}, []),
        ({8: 10, 9: 11.1, 24: 11.1}, ["the pick"]),
        ({8: 5, 9: 10.1, 24: 10.1}, ["the dearest"]),
        ({8: 10, 9: 12.6, 24: 10}, ["fewer tokens"]),
    ],
)
def test_the_cost_model_is_held_to_a_tenth_and_a_cliff_is_found(bench, picks, missed):
    case = bench.suite.Case("untuned", "fp8", 24, 576, 7168)
    picked = {case._replace(m=m): us for m, us in picks.items()} | {case._replace(m=1, n=1 << 20): 900}
    bars = bench.untuned.bars(picked, {case: 10})
    assert [" ".join(what.split()[:2]) for what, measured, most in bars if measured > most] == missed
