import pytest
import torch

import kgen
from kgen.compat.infinicore import per_token_quant_int8, scaled_mm
from tests.layers import integers, normal

both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def check_layer(m, n, k, dtype, device):
    x, bias = normal(m, k, dtype=dtype, device=device), 10 * normal(n, dtype=dtype, device=device)
    b, scale_b = integers(-20, 21, n, k, device=device).T, normal(n, 1, dtype=torch.float32, device=device)
    q, scale = per_token_quant_int8(x)
    largest = x.float().abs().amax(-1, keepdim=True)
    assert q.is_contiguous() and torch.equal(q, (x.float() * (127 / largest)).round().to(torch.int8))
    torch.testing.assert_close(scale, largest / 127, rtol=2e-7, atol=0)
    expected = (q.double() @ b.double()).float() * scale * scale_b.T + bias
    assert torch.equal(scaled_mm(q, b, scale, scale_b, dtype, bias), expected.to(dtype))


@both_types
@pytest.mark.parametrize(("m", "n", "k"), [(0, 24, 128), (1, 24, 128), (130, 24, 144), (3, 7, 45)])
def test_quantize_then_multiply(anywhere, m, n, k, dtype):
    check_layer(m, n, k, dtype, anywhere)


@pytest.mark.gpu
@both_types
@pytest.mark.parametrize("m", [1, 100, 1000, 2000])
def test_the_originals_shapes(m, dtype):
    check_layer(m, 10752, 3584, dtype, "cuda")


def test_any_layout_of_b_and_one_scale_for_a_whole_tensor(anywhere):
    a, base = integers(-128, 128, 2, 3, 128, device=anywhere), integers(-128, 128, 200, 200, device=anywhere)
    half = torch.tensor(0.5, device=anywhere)
    for b in base[:128, :24], base[:24, :128].T, base.flatten()[1 : 1 + 24 * 128].view(24, 128).T:
        assert torch.equal(scaled_mm(a, b, half, half, torch.float32).double(), a.double() @ b.double() / 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": integers(-1, 2, 4, 8)}, r"b must have shape \[8, N\]; got \[4, 8\]"),
        ({"b": integers(-1, 2, 8, 0)}, "N of b must be from 1"),
        ({"scale_b": torch.ones(2, 2)}, r"scale_b must have shape \[4\]"),
        ({"scale_a": torch.ones(2, device="meta")}, "scale_a must be on cpu"),
        ({"out_dtype": "bf16"}, "out_dtype must be"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = {"a": integers(-1, 2, 2, 8), "b": integers(-1, 2, 8, 4), "out_dtype": torch.float16}
    with pytest.raises(kgen.KgenError, match=message):
        scaled_mm(**good | {"scale_a": torch.ones(2), "scale_b": torch.ones(4)} | changes)
