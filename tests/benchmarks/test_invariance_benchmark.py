"""The verdict on what batch invariance costs."""

import importlib

import pytest

from tests.sandbox import ROOT


@pytest.mark.parametrize(
    ("ratios", "passes"), [((1.0, 1.2), True), ((1.11, 1.11), False), ((0.9, 1.26), False)]
)
def test_a_band_is_held_to_its_mean_and_to_its_worst_case(monkeypatch, ratios, passes):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("invariance")
    cases = [module.Case("llama", "w4a16", m, 4096, 4096) for m in (1, 16, 4096)]
    decode, prefill = module.verdicts(dict(zip(cases, (*ratios, 1.0))))
    assert decode[0] == passes and prefill == (True, "wNa16, prefill: 1.000, and at worst 1.000")
