"""The reference and the quantizers, against the originals' recorded outputs."""

import math
import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import kgen
from kgen.common.bit_stream import from_bit_stream
from kgen.common.tensors import from_nibbles, temporaries_within, to_nibbles
from kgen.formats.activations.int8 import quantize_int8
from kgen.formats.activations.rotated import hadamard, quantize_rotated, seeded_rotation
from kgen.formats.lloyd_max import fit_int8, lloyd_max_levels
from kgen.quant import reference
from kgen.quant.quantizing import quantize_plain
from tests.layers import FORMATS, formats, normal, random_layer, relative_error, same_layer, vector

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("name", [f"w4a4_m{m}{bias}" for m in (1, 3, 40) for bias in ("", "_bias")])
def test_w4a4_vectors(fixtures, name):
    v = vector(fixtures, name)
    w = kgen.Weight.from_codes(
        "w4a4",
        from_nibbles(v.w.view(-1, 256), 512),
        v.row_norms,
        codebook=v.weight_codes,
        step=0.04,
        activation_codebook=v.activation_codes,
        activation_step=0.03,
        boundaries=torch.zeros(15),
    )
    x = kgen.Activation(v.x, v.token_norms, "w4a4", torch.bfloat16)
    y = reference.linear(x, w._plain(), getattr(v, "bias", None))
    assert (y.view(torch.int16) - v.out.view(torch.int16)).abs().max() <= name.endswith("bias")


def test_w4a4_activation_vector(fixtures):
    v = vector(fixtures, "w4a4_quantize")
    codes, norms = quantize_rotated(v.x, v.permutation, v.signs, v.boundaries, 512)
    assert torch.equal(to_nibbles(codes), v.packed)
    torch.testing.assert_close(norms, v.norms, rtol=1e-6, atol=0)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group", [128, 512])
def test_gptq_vectors(fixtures, bits, group):
    v = vector(fixtures, f"gptq{bits}_g{group}")
    codes = from_bit_stream(v.mat.T.contiguous().view(torch.uint8), bits, 512)
    zeros = from_bit_stream(v.zeros.view(torch.uint8), bits, 256).T.int() + 1
    w = kgen.Weight.from_codes(
        f"w{bits}a16", codes, v.scales.T, zeros, group_size=128 if group == 128 else None
    )
    assert relative_error(v.mul_before + reference.linear(v.vec, w._plain()), v.mul_after) < 1e-6


@pytest.mark.parametrize("ue8m0", [False, True])
def test_fp8_activation_vectors(fixtures, ue8m0):
    v = vector(fixtures, f"fp8_token_ue{ue8m0:d}")
    x = reference.quantize_activation(v.x, random_layer(kgen.Format("fp8", ue8m0=ue8m0), 1, 640))
    assert torch.equal(x.values.view(torch.uint8), v.q) and torch.equal(x.scales, v.sf)


def test_fp8_gemm_vector(fixtures):
    v = vector(fixtures, "fp8_gemm")
    w = kgen.Weight.from_codes("fp8", v.w.view(E4M3), v.w_sf)
    y = reference.linear(kgen.Activation(v.x.view(E4M3), v.x_sf, "fp8", torch.bfloat16), w._plain())
    assert relative_error(y, v.out) < 4e-3


def test_packed_scales_mean_their_powers_of_two(fixtures):
    v, layer = vector(fixtures, "pack_ue8m0"), random_layer(kgen.Format("fp8"), 7, 640)
    values = torch.randn(37, 640, generator=torch.Generator().manual_seed(0)).to(E4M3)
    unpacked, packed = (kgen.Activation(values, s, "fp8", torch.float32) for s in (v.sf, v.packed))
    assert torch.equal(reference.linear(packed, layer), reference.linear(unpacked, layer))


def test_levels_and_rotation_are_orbitquants(fixtures):
    folder = fixtures / "checkpoints/orbitquant_w4a4"
    stored, expected = load_file(folder / "model.safetensors"), load_file(folder / "expected.safetensors")
    torch.testing.assert_close(torch.tensor(lloyd_max_levels(384)), expected["centroids"], rtol=2e-6, atol=0)
    permutation, signs = seeded_rotation(384)
    assert torch.equal(permutation, expected["permutation"]) and torch.equal(signs, expected["signs"])
    codes = from_nibbles(stored["layer.packed_weight_indices"].view(96, -1), 384)
    w = kgen.Weight.from_codes("w4a4", codes, stored["layer.row_norms"])
    assert relative_error(w.dequantize(), expected["weight"]) < 5e-3  # the codebook's fit to int8
    assert relative_error(reference.linear(expected["input"], w._plain()), expected["output"]) < 0.03


def test_levels_match_the_closed_forms():
    assert lloyd_max_levels(3) == pytest.approx([(2 * i - 15) / 16 for i in range(16)], abs=1e-5)  # uniform
    gaussian = [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326]  # Max, 1960
    assert [level * math.sqrt(131071) for level in lloyd_max_levels(131071)[8:]] == pytest.approx(
        gaussian, abs=3e-4
    )


@pytest.mark.parametrize("k", [1, 2, 4, 5, 17, 65, 4096])
def test_any_width_has_sixteen_distinct_int8_levels(k):
    levels = lloyd_max_levels(k)
    codes, step = fit_int8(levels)
    assert codes == sorted(set(codes)) and len(codes) == 16 and levels[-1] <= 1
    assert [code * step for code in codes] == pytest.approx(levels, abs=levels[-1] / 128)


def test_hadamard_is_sylvesters():
    expected = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(8)] for i in range(8)])
    assert torch.equal(hadamard(torch.eye(16), 8), torch.block_diag(expected, expected))


def test_int8_tokens_round_to_even_and_keep_nan_in_the_scale():
    x = torch.tensor([[127, 0.5, 1.5, -2.5], [0, 0, 0, 0], [1, math.nan, 2, 3]])
    values, scales = quantize_int8(x)
    assert values.tolist() == [[127, 0, 2, -2], [0] * 4, [0] * 4]
    assert scales[0] == 1 and 0 < scales[1] < 1e-12 and scales[2].isnan()


WEIGHT_ERROR = {
    "w2a8": 0.45,
    "w2a16": 0.6,
    "w3a16": 0.25,
    "w4a4": 0.11,
    "w4a8": 0.15,
    "w4a16": 0.13,
    "fp8": 0.03,
    "mxfp4": 0.115,
    "nvfp4": 0.1,
    "nf4": 0.095,
    "fp4": 0.125,
    "w4afp8": 0.12,
    "w1a16": 0.61,
    "w5a16": 0.05,
    "w6a16": 0.025,
    "w7a16": 0.0125,
    "fp8a16": 0.03,
    "mxfp8": 0.03,
}
TOKEN_ERROR = {"uint8": 0.11, "float8_e4m3fn": 0.03}


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_quantize_is_as_close_as_its_bits_allow(format):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(300, 456, generator=generator), torch.randn(5, 456, generator=generator)
    weight[3] = 0
    w = kgen.quantize(weight, format)
    assert w.format == format and not w.dequantize()[3].any()
    by_range = format.scheme == "w2a8" and not format.symmetric  # and not ternary
    assert relative_error(w.dequantize(), weight) < WEIGHT_ERROR.get(
        "w2a16" if by_range else format.scheme, 0.01
    )
    y, weights = reference.linear(x, w._plain()), w._weights
    rounds = format == kgen.Format("w4afp8", fast_accum=True)
    used = weights.operands(w._plain().tensors, slice(None)).float() if rounds else w.dequantize()
    assert relative_error(used, w.dequantize()) < 0.03
    assert relative_error(y, x @ used.T) < TOKEN_ERROR.get(w._weights.activations.value_dtype, 0.01)
    with temporaries_within(0):
        assert same_layer(quantize_plain(weight, format), w._plain())
        torch.testing.assert_close(reference.linear(x, w._plain()), y)


def test_a_ternary_weight_survives_quantize():
    weight = torch.randint(-1, 2, (9, 200), generator=torch.Generator().manual_seed(0)) * 0.37
    assert torch.equal(kgen.quantize(weight, "w2a8").dequantize(), weight)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(formats, st.lists(st.integers(0, 3), max_size=3), st.integers(1, 5), st.integers(1, 140))
def test_any_shape_runs_and_zero_tokens_give_the_bias(format, tokens, n, k):
    layer = quantize_plain(torch.randn(n, k, generator=torch.Generator().manual_seed(0)), format)
    bias = torch.arange(n, dtype=torch.float16)
    y = reference.linear(torch.zeros(*tokens, k, dtype=torch.float16), layer, bias)
    assert y.dtype == torch.float16 and torch.equal(y, bias.expand(*tokens, n))


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        ([[1.0]], TypeError, "weight must be a torch.Tensor; got list"),
        (torch.ones(2, 2, dtype=torch.int8), TypeError, "weight must be .* got torch.int8"),
        (torch.ones(4), ValueError, r"weight must have shape \[N, K\] or \[E, N, K\]; got \[4\]"),
        (torch.ones(4, 0), ValueError, "K of weight must be from 1"),
        (torch.ones(2, 2, device="meta"), ValueError, "weight must be on the CPU or a CUDA device; got meta"),
        (torch.tensor([[1.0, math.nan]]), ValueError, "weight must be finite"),
        (torch.tensor([[1.0, -math.inf]]), ValueError, "weight must be finite"),
    ],
)
def test_quantize_names_what_is_wrong(weight, error, message):
    with pytest.raises(error, match=message) as caught:
        kgen.quantize(weight, "w4a16")
    assert isinstance(caught.value, kgen.KgenError)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_reference_calls_no_packer(format):
    """Or else a fault in the packing could cancel out."""
    layer, x, called = random_layer(format, 4, 256), normal(3, 256), set()
    offsets, rows = torch.tensor([0, 1, 3]), torch.tensor([2, 0, 1])

    def note(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("kgen."):
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        reference.linear(x, layer)
        reference.grouped_linear(x, lambda expert: layer, offsets, None, rows, torch.empty(3, 4))
        reference.dequantize(layer)
    finally:
        sys.setprofile(None)
    assert {"operands", "scaled", "dequantize"} <= called
    assert not [name for name in called if re.match(r"(un)?pack(_|$)|(to|from)_(lanes|words)", name)]
