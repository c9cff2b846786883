"""The multistage mainloop's split of a last wave, which the sweeps' two SMs hardly reach."""

from dataclasses import replace

import pytest
import torch

import kgen
from generators.case import parse_case
from generators.check import check, wrong_at
from generators.data import Dice
from generators.trial import Trial
from kgen.compat import infinicore
from kgen.jit.program import HOPPER
from kgen.kernels.render import render
from kgen.runtime import call
from kgen.runtime.devices import required_gpu, standing_in
from tests.emulator import emulated
from tests.layers import assert_matches_reference, integers, normal, random_weight

ARCH = "sm_89"
SHORT = "multistage tokens=64 channels=64 warps_m=1 warps_n=2 warps_k=2 fields=2 pieces=8 resident=1"
TALL = "multistage tokens=128 channels=128 warps_m=1 warps_n=4 warps_k=1 fields=1 pieces=8 resident=1"


@pytest.fixture
def ada():
    """The device on which an sm_89's kernels run."""
    if not torch.cuda.is_available():
        with emulated(ARCH, sm_count=58):
            yield torch.device("cpu")
    elif required_gpu("cuda").arch in (ARCH, HOPPER):
        with standing_in(ARCH):
            yield torch.device("cuda")
    else:
        pytest.skip(f"this GPU cannot run the kernels of {ARCH}")


@pytest.mark.parametrize(
    "case",
    [
        f"w8a8 n=130 k=1100: {SHORT}",
        f"w4a16 n=272 k=1100 activation=silu: {TALL}",
        f"fp8 n=56 k=1100 experts=5: {SHORT}",
    ],
)
def test_any_split_matches_the_reference(ada, case):
    spec, gpu = parse_case(case, ARCH).spec, required_gpu(ada)
    m, seen = spec.tokens + 21, set()
    trial = Trial(spec, m, Dice(0, ada), ada)
    for turn, sms in enumerate((3, 5, 13, 19, 31, 48)):
        assert wrong_at(trial, gpu.limited_to(sms), m, turn) is None, sms
        seen.add(spec._split(m, sms)[1])
    assert {3, 8} < seen and len(seen) >= 4


def test_its_frugal_form_matches_the_reference(ada, monkeypatch):
    def frugal(spec):
        return replace(program := render(spec), source="#define SPILLED\n" + program.source)

    monkeypatch.setattr(call, "render", frugal)
    assert check(parse_case(f"w4a16 n=72 k=1100: {SHORT}", ARCH), ada) is None


def test_only_a_last_wave_that_leaves_half_the_card_idle_is_split():
    spec = parse_case(f"w4a16 n=6400 k=4096: {SHORT}", ARCH).spec  # 100 tiles

    def launches(sms):
        found = spec.launches(64, sms)
        return [blocks for blocks, _ in found.each], found.workspace_bytes // (4 * 64 * 64)

    assert launches(100) == launches(128) == launches(58) == ([100], 0)
    assert launches(84) == ([84 + 16 * 5, 16 * 2], 16 * 5)
    assert launches(99) == ([99 + 8, 2], 8)


def test_split_sums_repeat_their_bits(ada):
    w, x = random_weight("w4a16", 200, 2048, ada), normal(64, 2048, device=ada)
    spec = parse_case(f"w4a16 n=200 k=2048: {SHORT}", ARCH).spec
    kernel = kgen.get_kernel("w4a16", 64, 200, 2048, device=ada, spec=spec)
    y = kernel(x, w)
    assert_matches_reference(y, x, w)
    assert torch.equal(kernel(x, w), y)


@pytest.mark.usefixtures("emulator")
def test_on_hopper_a_drop_in_that_tma_cannot_read_gets_it():
    a, b, one = integers(-128, 128, 512, 1001), integers(-128, 128, 256, 1001).T, torch.ones(())
    with emulated(HOPPER) as gpu:
        y = infinicore.scaled_mm(a, b, one, one, torch.float32)
    assert torch.equal(y, (a.double() @ b.double()).float())
    assert "multistage" in gpu.launched[-1].name
