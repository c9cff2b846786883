"""A warm call allocates its output and scratch of the order of its activations: never a weight's worth."""

import pytest
import torch

import kgen
from kgen.compat import infinicore, orbitquant
from tests.layers import integers, normal

pytestmark = pytest.mark.gpu
N, K = 2048, 4096  # even at 2 bits, the weight is several times the largest allowance below


def assert_allocates_little(call, m):
    def requested():
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    call()
    before = requested()
    y = call()
    assert 0 <= requested() - before - y.nbytes <= 2 * m * K


@pytest.mark.parametrize("scheme", ["w4a4", "w2a8", "w8a8", "w4a16", "fp8"])
def test_a_layer(scheme):
    w, bias = kgen.quantize(normal(N, K, device="cuda"), scheme), normal(N, device="cuda")
    for m in 1, 64:
        x = normal(m, K, device="cuda")
        assert_allocates_little(lambda x=x: kgen.linear(x, w, bias), m)


@pytest.mark.parametrize("m", [1, 64])
def test_the_drop_ins_read_their_weights_in_place(m):
    x, w = (integers(-128, 128, rows, K, device="cuda") for rows in (m, N))
    scales = torch.ones(m, device="cuda"), torch.ones(N, device="cuda")
    assert_allocates_little(lambda: infinicore.scaled_mm(x, w.T, *scales, torch.bfloat16), m)

    nibbles = [integers(0, 256, rows, K // 2, device="cuda") for rows in (m, N)]
    arguments = *nibbles, *scales, *integers(-127, 128, 2, 16, device="cuda")
    keywords = {"activation_scale": 1.0, "weight_scale": 1.0, "out_features": N, "in_features": K}
    assert_allocates_little(lambda: orbitquant.matmul_packed_w4a4_int8(*arguments, **keywords), m)
