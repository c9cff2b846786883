"""Values that have given other quantized GEMM libraries NaN, infinity or different bits."""

import subprocess
import sys

import pytest
import torch

import kgen
from kgen.quant import reference
from tests.layers import assert_matches_reference, normal, random_weight

gpu = pytest.mark.gpu
FAMILIES = ["w4a4", "w2a8", "w8a8", "w4a16", "fp8"]
N, K = 40, 256  # one shape, so that these tests share their kernels
few_and_many = pytest.mark.parametrize("m", [8, 129])


def full(value, *shape, dtype, device):
    return torch.full(shape, value, dtype=dtype, device=device)


@few_and_many
def test_float16_overflows_only_if_the_result_does(device, m):
    scales = full(2**-10, N, 2, dtype=torch.float16, device=device)
    w = kgen.Weight.from_codes(
        "w4a16", full(15, N, K, dtype=torch.uint8, device=device), scales, symmetric=True
    )
    assert (kgen.linear(full(1024, m, K, dtype=torch.float16, device=device), w) == 1792).all()

    scales = full(2**-10, max(m, N), dtype=torch.float32, device=device)
    w = kgen.Weight.from_codes("w8a8", full(127, N, 4096, dtype=torch.int8, device=device), scales[:N])
    x = kgen.Activation(
        full(127, m, 4096, dtype=torch.int8, device=device), scales[:m], "w8a8", torch.float16
    )
    assert (kgen.linear(x, w) == 63).all()


@few_and_many
def test_weights_outside_float16s_range_still_multiply_float16_tokens(device, m):
    scales = torch.tensor([2.0**15, 2.0**-26], device=device).repeat(N // 2)[:, None].expand(N, 2)
    w = kgen.Weight.from_codes(
        "w4a16", full(15, N, K, dtype=torch.uint8, device=device), scales, symmetric=True
    )
    y = kgen.linear(full(2**-10, m, K, dtype=torch.float16, device=device), w, out_dtype=torch.float32)
    assert torch.equal(y, (7 * K * 2**-10 * scales[:, 0]).expand(m, N))


@few_and_many
@pytest.mark.parametrize("scheme", FAMILIES)
def test_bfloat16_keeps_its_range(device, scheme, m):
    w, x = random_weight(scheme, N, K, device), 1e5 * normal(m, K, device=device)
    y = kgen.linear(x, w)
    assert y.isfinite().all()
    assert_matches_reference(y, x, w)


@few_and_many
@pytest.mark.parametrize("scheme", FAMILIES)
def test_zero_rows_blocks_and_channels_give_the_bias(device, scheme, m):
    weight, x, bias = (
        normal(N, K, device=device),
        normal(m, K, device=device, seed=1),
        normal(N, device=device),
    )
    weight[3], weight[:, :128], x[2], x[4, 128:] = 0, 0, 0, 0
    w = kgen.quantize(weight, scheme)
    y = kgen.linear(x, w, bias)
    assert torch.equal(y[2], bias) and (y[:, 3] == bias[3]).all()
    assert_matches_reference(y, x, w, bias)


@few_and_many
@pytest.mark.parametrize("scheme", FAMILIES)
def test_nan_and_infinity_stay_in_their_rows(device, scheme, m):
    w, x = random_weight(scheme, N, K, device), normal(m, K, device=device)
    clean = kgen.linear(x, w)
    x[5], x[6], x[7, 200] = torch.nan, torch.inf, torch.nan
    y = kgen.linear(x, w)
    assert torch.equal(y[:5], clean[:5]) and torch.equal(y[8:], clean[8:])
    assert y[5].isnan().all() and not y[6].isfinite().any() and y[7].isnan().all()


REPEATED = """
import torch, kgen
torch.manual_seed(0)
w = kgen.quantize(torch.randn(1536, 8960, device="cuda"), "w4a16")
x = torch.randn(1, 8960, device="cuda", dtype=torch.bfloat16)
runs = torch.cat([kgen.linear(x, w, out_dtype=torch.float32) for _ in range(200)])
bits = runs.view(torch.int32).unique(dim=0).tolist()
"""


@gpu
def test_split_sums_repeat_their_bits_across_runs_and_processes():
    here = {}
    exec(REPEATED, here)
    elsewhere = subprocess.check_output([sys.executable, "-c", REPEATED + "print(bits)"], text=True)
    assert len(here["bits"]) == 1 and elsewhere.strip() == str(here["bits"])


@pytest.mark.parametrize("scheme", ["w4a4", "w2a8", "w8a8"])
def test_integer_schemes_give_a_token_the_same_bits_in_any_batch(device, scheme):
    w, x = random_weight(scheme, N, K, device), normal(512, K, device=device)
    alone = kgen.linear(x[:1], w)[0]
    for m in 2, 17, 33, 512:
        assert torch.equal(kgen.linear(x[:m].flip(0), w)[-1], alone)


@pytest.mark.parametrize("runs", [3, pytest.param(1000, marks=gpu)])
def test_what_the_output_held_does_not_matter(device, runs):
    w, x = random_weight("w4a16", 512, K, device), normal(8, K, device=device)
    outputs = full(torch.nan, runs, 8, 512, dtype=torch.bfloat16, device=device)
    for out in outputs:
        kgen.linear(x, w, out=out)
    assert (outputs == outputs[0]).all()
    assert_matches_reference(outputs[0], x, w)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_extreme_zero_points_side_by_side_decode_exactly(device, bits):
    top = 1 << bits
    codes = (torch.arange(6 * 64, device=device).view(6, 64) * 37 // 5) % top
    zeros = torch.tensor([0, top - 1, top, 0, top // 2, 1], device=device)
    w = kgen.Weight.from_codes(f"w{bits}a16", codes, torch.ones(6, device=device), zeros)
    for rows in torch.eye(64, dtype=torch.bfloat16, device=device).split(8):
        assert torch.equal(kgen.linear(rows, w).float(), rows.float() @ (codes - zeros[:, None]).float().T)


def test_a_ue8m0_format_leaves_a_weights_own_scales_alone():
    codes = torch.ones(3, 128).to(torch.float8_e4m3fn)
    w = kgen.Weight.from_codes("fp8", codes, torch.tensor([[0.3]]), ue8m0=True)
    assert (kgen.Weight.from_state_dict(w.state_dict()).dequantize() == 0.3).all()


@pytest.mark.parametrize("k", [128, 640, 1152])
def test_garbage_round_activation_scales_is_never_read(device, k):
    w = random_weight("fp8", N, k, device, ue8m0=True)
    x = reference.quantize_activation(normal(5, k, device=device), w._plain())
    clean, blocks = kgen.linear(x, w), k // 128
    assert_matches_reference(clean, x, w)

    by_column = full(torch.nan, blocks, 8, dtype=torch.float32, device=device).T[:5].copy_(x.scales)
    exponents = full(255, 8, -(-blocks // 4) * 4, dtype=torch.uint8, device=device)
    exponents[:5, :blocks] = x.scales.view(torch.int32) >> 23
    packed = exponents.view(torch.int32).T.contiguous().T[:5]
    for scales in by_column, packed:
        assert torch.equal(kgen.linear(kgen.Activation(x.values, scales, w.format, x.dtype), w), clean)
