"""A race between chained kernels may show once in thousands of runs."""

import pytest
import torch

import kgen
from tests.layers import normal

pytestmark = pytest.mark.gpu
GPU, REPLAYS, HIDDEN = "cuda", 10_000, 2048


def weight(scheme, *shape):
    return kgen.quantize(normal(*shape, device=GPU) / 45, scheme)


def assert_repeats(call):
    expected, differed = call(), torch.zeros((), dtype=torch.bool, device=GPU)
    assert expected.isfinite().all() and expected.any()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call()
        differed |= (y != expected).any()
        y.fill_(torch.nan)
    for _ in range(REPLAYS):
        graph.replay()
    assert not differed


@pytest.mark.parametrize("m", [1, 130])
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8", "w4a4"])
def test_a_block_gives_the_same_bits_every_time(scheme, m):
    qkv, o, gate_up, down = (
        weight(scheme, n, k) for n, k in ((3072, HIDDEN), (HIDDEN, HIDDEN), (11008, HIDDEN), (HIDDEN, 5504))
    )
    x, residual, gain = (
        normal(m, HIDDEN, device=GPU),
        normal(m, HIDDEN, device=GPU, seed=1),
        normal(HIDDEN, device=GPU),
    )

    def block():
        h, carried = kgen.rms_norm(x, gain, 1e-5, residual=residual, quantize_for=qkv)
        h = kgen.linear(kgen.linear(h, qkv)[:, :HIDDEN], o)
        h, _ = kgen.rms_norm(h, gain, 1e-5, residual=carried, quantize_for=gate_up)
        return kgen.linear(kgen.gated_linear(h, gate_up, quantize_for=down), down)

    assert_repeats(block)


@pytest.mark.parametrize("m", [1, 16, 300])
@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_an_expert_layer_gives_the_same_bits_every_time(scheme, m):
    stacks, x = (
        (weight(scheme, 32, 1024, HIDDEN), weight(scheme, 32, HIDDEN, 512)),
        normal(m, HIDDEN, device=GPU),
    )
    weights, experts = normal(m, 36, device=GPU).softmax(-1).topk(6)
    assert_repeats(lambda: kgen.moe(x, *stacks, experts, weights))
