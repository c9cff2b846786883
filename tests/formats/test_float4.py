"""mxfp4, nvfp4, nf4 and fp4: every code and scale reaches the output unrounded."""

import pytest
import torch

import kgen
from kgen import Weight
from kgen.formats import LevelFormat
from kgen.formats.registry import SCHEMES
from tests.layers import normal, relative_error

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CODES = (torch.arange(128) * 7 // 3 % 16).to(torch.uint8)
FLOAT4 = [name for name, scheme in SCHEMES.items() if issubclass(scheme, LevelFormat) and scheme.bits == 4]


def through_the_kernels(w, dtype, device):
    """The weight as both mainloops see it: one takes few tokens, and one many."""
    w, eye = w.to(device), torch.eye(128, dtype=dtype, device=device)
    few = torch.cat([kgen.linear(rows, w, out_dtype=torch.float32) for rows in eye.split(8)])
    return few.T.cpu(), kgen.linear(eye, w, out_dtype=torch.float32).T.cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_e4m3_scale_is_exact(device, dtype):
    scales = (
        ((torch.arange(127)[:, None] + torch.arange(8) * 16) % 127).to(torch.uint8).view(torch.float8_e4m3fn)
    )
    w = Weight.from_codes("nvfp4", CODES.repeat(127, 1), scales, global_scale=4.0)
    expected = E2M1[CODES.int()] * scales.float().repeat_interleave(16, 1) / 4
    assert all(torch.equal(got, expected) for got in (w.dequantize(), *through_the_kernels(w, dtype, device)))


@pytest.mark.parametrize(("dtype", "spread"), [(torch.bfloat16, 100), (torch.float16, 24)])
def test_ue8m0_scales_are_exact_whatever_a_rows_largest(device, dtype, spread):
    exponents = (torch.arange(1, 252, 10)[:, None] - torch.tensor([3, 0, spread, 1])).clamp_min(0)
    w = Weight.from_codes("mxfp4", CODES.repeat(len(exponents), 1), exponents.to(torch.uint8))
    expected = (E2M1[CODES.int()] * (exponents - 127.0).double().exp2().repeat_interleave(32, 1)).float()
    assert all(torch.equal(got, expected) for got in (w.dequantize(), *through_the_kernels(w, dtype, device)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [2.0**-30, 2.0**20])
def test_any_table_of_any_size(device, dtype, size):
    levels = normal(16).to(dtype).float() * size
    w = Weight.from_codes("nf4", CODES.repeat(3, 1), torch.full((3, 2), 0.25), levels=levels)
    expected = levels[CODES.int()].expand(3, 128) / 4
    assert all(torch.equal(got, expected) for got in (w.dequantize(), *through_the_kernels(w, dtype, device)))


@pytest.mark.parametrize(("scheme", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5), ("nf4", 4.5)])
def test_scales_take_their_true_width(scheme, bits):
    w = kgen.quantize(normal(64, 4096), scheme)
    assert 8 * (w.tensors["codes"].nbytes + w.tensors["groups"].nbytes) == bits * 64 * 4096


@pytest.mark.parametrize("scheme", FLOAT4)
def test_a_cut_inside_a_group_keeps_its_values_and_runs(device, scheme):
    whole = kgen.quantize(normal(8, 300), scheme)
    w, x = whole.shard(1, 21, 290), normal(3, 269)
    assert torch.equal(Weight.from_state_dict(w.state_dict()).dequantize(), whole.dequantize()[:, 21:290])
    assert relative_error(kgen.linear(x.to(device), w.to(device)), x.float() @ w.dequantize().T) < 0.005


@pytest.mark.parametrize("scheme", FLOAT4)
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_quantize_takes_weights_of_any_size(scheme, size):
    weight = normal(8, 128, dtype=torch.float32) * size
    error = (kgen.quantize(weight, scheme).dequantize() - weight).double().norm()
    assert error <= 0.14 * weight.double().norm()


@pytest.mark.parametrize(
    ("scheme", "scale", "more", "message"),
    [
        ("mxfp4", 3.0, {}, "must be powers of two"),
        ("mxfp4", 0.0, {}, "must be powers of two"),
        ("mxfp4", -1.0, {}, "must be powers of two"),
        ("mxfp4", 1.0, {"global_scale": 1.0}, "global_scale must be None: .*mxfp4.* has none"),
        ("nvfp4", 1.01, {"global_scale": 1.0}, "must be e4m3 values"),
        ("nvfp4", -1.0, {"global_scale": 1.0}, "must be e4m3 values"),
        ("nvfp4", 1.0, {}, "global_scale must be given"),
        ("nvfp4", 1.0, {"global_scale": 0.0}, "global_scale must be positive"),
        ("nf4", 1.0, {"levels": torch.ones(8)}, r"levels must have shape \[16\]"),
        ("nf4", 1.0, {"levels": torch.full((16,), torch.nan)}, "the largest of levels"),
        ("nf4", 1.0, {"zeros": torch.ones(1, 1, dtype=torch.int32)}, "zeros must be None: .*nf4.* has none"),
    ],
)
def test_what_cannot_be_held_is_refused(scheme, scale, more, message):
    with pytest.raises(kgen.KgenError, match=message):
        Weight.from_codes(scheme, CODES[None, :16], torch.full((1, 1), scale), **more)


@pytest.mark.parametrize("scheme", FLOAT4)
def test_the_largest_floats_stay_finite(scheme):
    assert kgen.quantize(torch.full((1, 32), 3e38), scheme).dequantize().isfinite().all()


def test_a_ue8m0_nan_is_refused():
    with pytest.raises(kgen.KgenError, match="scales must be finite"):
        Weight.from_codes("mxfp4", CODES[None, :16], torch.full((1, 1), 255, dtype=torch.uint8))
