"""Selection on cards without wgmma, by their published facts."""

from dataclasses import replace

import pytest

from generators import sweep
from kgen.formats import Format
from kgen.formats.registry import SCHEMES
from kgen.jit.program import ARCHITECTURES, HOPPER, SHARED_BYTES, TYPICAL_SMS
from kgen.kernels import space
from kgen.kernels.cards import CARDS, card_of
from kgen.kernels.epilogues import gated
from kgen.kernels.problem import Problem
from kgen.select import cost
from kgen.select.dispatch import dispatch_table

OTHERS = [arch for arch in ARCHITECTURES if arch != HOPPER]
LLAMA = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
NAMED = {card.name: card for card in CARDS}


def pick(card, m, n, k, scheme="w4a16"):
    return dispatch_table(Problem(Format(scheme), n, k, card.arch), False).choose(m, card.sms)


def test_a_target_and_its_sms_name_each_card():
    assert [card_of(card.arch, card.sms).name for card in CARDS] == list(NAMED)
    assert set(TYPICAL_SMS.items()) <= {(card.arch, card.sms) for card in CARDS}


def test_an_unlisted_card_takes_the_nearest_ones_rates_for_each_sm():
    slice_of_a100 = card_of("sm_80", 98)
    assert slice_of_a100.name == "A100" and slice_of_a100.bf16 == pytest.approx(312 * 98 / 108)


@pytest.mark.parametrize("m", [1, 4096])
def test_no_estimate_beats_a_cards_bandwidth_or_tensor_rate_by_much(m):
    for card in (card for card in CARDS if card.arch != HOPPER):
        least = max(28672 * 4096 / 2 / card.gigabytes / 1e3, 2 * m * 28672 * 4096 / card.bf16 / 1e6)
        assert cost.estimate(pick(card, m, 28672, 4096), m, card.sms) > 0.8 * least, card.name


def test_an_l4_and_an_a100_get_different_tiles():
    def tiles(card):
        specs = (pick(NAMED[card], m, *shape) for shape in LLAMA for m in (64, 256, 1024))
        return [(spec.tokens, spec.channels) for spec in specs]

    assert tiles("L4") != tiles("A100")


@pytest.mark.parametrize("arch", OTHERS)
def test_prefill_picks_a_tall_tile_that_fits(arch):
    for card in (card for card in CARDS if card.arch == arch):
        for scheme, shape in zip(("w4a16", "w8a8", "w4a4", "w7a16"), LLAMA):
            for spec in (pick(card, m, *shape, scheme) for m in (512, 1000, 4096, 20000)):
                assert spec.tokens >= 64 and spec.shared_bytes <= SHARED_BYTES[arch], (card.name, spec)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "arch", ["sm_89", "sm_100"]
)  # the least shared memory, and the fewest spare registers
def test_every_format_layout_schedule_and_epilogue_has_a_tall_tile(arch, scheme):
    for problem in sweep.problems(scheme, arch, [(4096, 4096)]):
        if (problem.dtype, problem.out_dtype) == ("bf16", "f32") and problem.schedule != "choices":
            specs = space.candidates(problem, 1 << 16)
            assert specs and {spec.mainloop for spec in specs} == {"multistage"}, problem


def test_a_batch_invariant_problem_gets_it_only_where_sums_are_exact():
    def mainloops(format):
        problem = replace(Problem(format, 4096, 4096, "sm_89"), batch_invariant=True)
        return {spec.mainloop for spec in space.candidates(problem, 4096)}

    assert mainloops(Format("w4a16")) == mainloops(Format("fp8")) == {"mma"}
    assert mainloops(Format("w8a8")) == mainloops(Format("w4a8", group_size=128)) == {"multistage"}


def test_on_hopper_a_weight_that_wgmma_cannot_serve_stays_on_the_kernels_that_were_surveyed():
    problem = Problem(Format("w4a16"), 2 * 257, 4096, HOPPER, epilogue=gated("silu"))
    assert dispatch_table(problem, False).choose(300, 132).mainloop == "mma"
