"""Weights that bring one calibrated scale for all of their 8-bit activations."""

import pytest
import torch

import kgen
from kgen import Format, Weight
from tests.layers import assert_matches_reference, normal, random_layer, relative_error

INT8, FP8 = Format("w8a8"), Format("fp8", weight_scale="row", activation_scale="token")
both = pytest.mark.parametrize("format", [INT8, FP8], ids=["int8", "fp8"])


def static(format, input_scale, device="cpu", k=256):
    layer = random_layer(format, 24, k)
    return Weight.from_codes(format, layer.codes, layer.scales, input_scale=input_scale).to(device)


@pytest.mark.parametrize(
    ("format", "expected"), [(INT8, [2, -2, 4, 127, -128, 127]), (FP8, [2.5, -1.5, 3.5, 448, -448, 448])]
)
def test_values_round_to_even_and_saturate(device, format, expected):
    x = torch.zeros(3, 256, dtype=torch.bfloat16)
    x[0, :6] = torch.tensor([1.25, -0.75, 1.75, 300, -300, 3e38])
    x[1, 9], x[2, 200] = torch.nan, torch.inf
    w = static(format, 0.5, device)
    tokens = kgen.quantize_activation(x.to(device), w)
    assert tokens.values[0, :6].float().tolist() == expected and tokens.scales[0] == 0.5
    y = kgen.linear(x.to(device), w)
    assert y[0].isfinite().all() and y[1:].isnan().all()


@both
@pytest.mark.parametrize("m", [1, 3, 130])
def test_no_gemm_finds_a_scale_of_its_own(device, format, m):
    w, x = static(format, 0.001, device), normal(m, 256, device=device)  # most values saturate
    y = kgen.linear(x, w)
    assert_matches_reference(y, x, w)
    assert relative_error(y, x.float() @ w.dequantize().T) > 0.5
    assert torch.equal(kgen.get_kernel(format, m, 24, 256, device=device)(x, w), y)


@both
def test_the_scale_is_saved_copied_cut_and_joined(device, format):
    w, other, x = static(format, 0.001, device), static(format, 0.01, device), normal(3, 256, device=device)
    y = kgen.linear(x, w)
    for same in (Weight.from_state_dict(w.state_dict()), Weight.cat([w.shard(0, 0, 5), w.shard(0, 5, 24)])):
        assert torch.equal(kgen.linear(x, same), y)
    assert torch.equal(kgen.linear(x, w.copy_(other)), kgen.linear(x, other))
    assert not torch.equal(kgen.linear(x, w), y)


@both
def test_shards_along_k_share_the_scale_and_so_sum_to_the_whole(format):
    w, x = static(format, 0.02), normal(3, 256, dtype=torch.float32)
    parts = (kgen.linear(x[:, a:b], w.shard(1, a, b)) for a, b in ((0, 37), (37, 256)))
    assert relative_error(sum(parts), kgen.linear(x, w)) < 1e-6


def test_what_cannot_share_or_take_a_scale_is_refused():
    w = static(INT8, 0.5)
    for action, cause in [
        (lambda: Weight.cat([w, static(INT8, 0.25)]), "same static input scale"),
        (lambda: Weight.cat([static(INT8, None), w]), "same static input scale"),
        (lambda: static(INT8, None).copy_(w), "must not have a static input scale"),
        (lambda: static(Format("fp8"), 0.5), "activation_scale='token'"),
        (lambda: static(INT8, torch.ones(2)), "must be one number"),
        *((lambda bad=bad: static(INT8, bad), "must be positive") for bad in (0, -1, 1e-45, 1e39, torch.nan)),
    ]:
        with pytest.raises(kgen.KgenError, match=cause):
            action()
