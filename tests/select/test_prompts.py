"""The kernels for prompts are chosen together, so that no length is left with a slow one."""

from itertools import product
from statistics import geometric_mean

import pytest

from kgen.common.sizes import MAX_M
from kgen.formats import Format
from kgen.kernels import space
from kgen.kernels.problem import Problem
from kgen.select import dispatch, prompts
from kgen.select.correction import estimate

LAYER = Problem(Format("w8a8"), 1000, 2048, "sm_90a")
HELD, MIDDLING, SHORT, LONG = space.candidates(LAYER, 1024)[:4]


def time(spec, m):
    """Alone, MIDDLING is best. Together, SHORT and LONG beat it at every length."""
    return {HELD: 4, MIDDLING: 1.2, SHORT: 1 if m <= 1024 else 3, LONG: 1 if m > 1024 else 3}[spec]


@pytest.mark.parametrize(("places", "chosen"), [(1, {MIDDLING}), (2, {SHORT, LONG}), (5, {SHORT, LONG})])
def test_a_kernel_that_the_others_make_needless_gives_way(places, chosen):
    found = prompts.cover([HELD], [MIDDLING, SHORT, LONG], places, time)
    assert set(found) == chosen and len(found) == len(chosen)


@pytest.mark.parametrize(("own", "chosen"), [(0.999, []), (0.99, [LONG])])
def test_no_kernel_is_compiled_for_a_tiny_gain(own, chosen):
    assert prompts.cover([HELD], [HELD, LONG], 3, lambda spec, m: own if spec == LONG else 1) == chosen


@pytest.mark.parametrize("experts", [0, 8, 2048])
def test_the_lengths_run_from_a_batch_to_twice_the_last_bucket(experts):
    layer, lengths = Problem(Format("w8a8"), 64, 256, "sm_90a", experts=experts), set()
    prompts.cover(space.candidates(layer, 4096)[:1], [], 1, lambda spec, m: lengths.add(m) or 1)
    assert 1 < min(lengths) / (256 * (experts or 1)) <= 1.25
    assert max(lengths) == (2048 * experts or 8192) <= MAX_M


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8"])
@pytest.mark.parametrize("shape", [(1280, 6144), (5120, 13824)])
def test_prompts_run_faster_than_on_each_buckets_own_favourite(scheme, shape):
    layer = Problem(Format(scheme), *shape, "sm_90a")
    table = dispatch.DispatchTable(layer, False)
    apart = table.up_to(256) + [dispatch.ranked(layer, m, False)[0] for m in (512, 1024, 4096)]

    def share(m):
        return estimate(table.choose(m, 132), m, 132) / min(estimate(spec, m, 132) for spec in apart)

    assert geometric_mean(share(round(256 * 2 ** (step / 7))) for step in range(1, 36)) < 0.995


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("experts", [0, 8])
def test_prompts_draw_only_on_kernels_that_the_sweeps_enumerate(arch, experts, monkeypatch):
    monkeypatch.setattr(prompts, "cover", lambda held, candidates, *_: list(candidates))
    for scheme, n in product(("w4a16", "w8a8"), (64, 1280)):
        layer = Problem(Format(scheme), n, 4096, arch, experts=experts)
        table = dispatch.DispatchTable(layer, False)
        assert set(table.up_to(256 * (experts or 1))) < set(table.up_to(MAX_M)) <= set(space.specs(layer))
