import hashlib
import json

import pytest
import torch

import kgen
from kgen.common.tensors import from_nibbles, to_nibbles
from kgen.compat.orbitquant import matmul_packed_w4a4_int8, quantize_activations_packed_w4
from kgen.formats.activations.rotated import quantize_rotated, seeded_rotation
from tests.layers import integers, normal, vector


def multiply(x, w, token_norms, row_norms, token_codes, weight_codes, k, **keywords):
    sizes = {"out_features": len(row_norms), "in_features": k}
    keywords = {"activation_scale": 0.03, "weight_scale": 0.04} | sizes | keywords
    return matmul_packed_w4a4_int8(x, w, token_norms, row_norms, token_codes, weight_codes, **keywords)


@pytest.mark.parametrize("name", [f"w4a4_m{m}{bias}" for m in (1, 3, 40) for bias in ("", "_bias")])
def test_vectors(anywhere, fixtures, name):
    v = vector(fixtures, name, anywhere)
    operands = v.x, v.w, v.token_norms, v.row_norms, v.activation_codes, v.weight_codes
    y = multiply(*operands, 512, bias=getattr(v, "bias", None), tile_m=7, tile_n=9, async_packed=True)
    assert y.shape == v.out.shape
    assert (y.view(torch.int16) - v.out.view(torch.int16)).abs().max() <= name.endswith("bias")


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_activation_vector(anywhere, fixtures, index):
    v = vector(fixtures, "w4a4_quantize", anywhere)
    rotation = v.permutation.to(index), v.signs, v.boundaries
    packed, norms = quantize_activations_packed_w4(v.x, *rotation, inv_sqrt_block=512**-0.5)
    assert torch.equal(packed, v.packed)
    torch.testing.assert_close(norms, v.norms, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("k", "size"), [(384, 32), (37, 1)])
def test_the_block_size_follows_inv_sqrt_block(anywhere, k, size):
    x, boundaries = normal(2, 3, k), torch.linspace(-2, 2, 15) * k**-0.5
    tensors = x, *seeded_rotation(k), boundaries
    packed, norms = quantize_activations_packed_w4(
        *(t.to(anywhere) for t in tensors), inv_sqrt_block=size**-0.5
    )
    codes, _ = quantize_rotated(*tensors, size)
    assert packed.is_contiguous() and norms.shape == (2, 3)
    assert (from_nibbles(packed.cpu(), k) != codes).sum() <= 1  # a tie


@pytest.mark.parametrize(("m", "k", "offset"), [(3, 37, 0), (3, 96, 0), (130, 96, 0), (3, 128, 1)])
def test_ragged_and_misaligned_weights_are_read_afresh_on_each_call(anywhere, m, k, offset):
    n, ones = 21, torch.ones(130, device=anywhere)
    tokens, books = integers(0, 16, m, k, device=anywhere), integers(-128, 128, 33, device=anywhere)[1:]
    w = torch.empty(offset + (n * k + 1) // 2, dtype=torch.uint8, device=anywhere)[offset:]
    for seed in 1, 2:
        codes = integers(0, 16, n, k, device=anywhere, seed=seed)
        w.copy_(to_nibbles(codes.flatten()))
        x, keywords = to_nibbles(tokens), {"activation_scale": 1, "weight_scale": 1}
        y = multiply(x, w, ones[:m], ones[:n], *books.split(16), k, output_dtype=torch.float32, **keywords)
        assert torch.equal(y.double(), books[tokens.int()].double() @ books[16 + codes.int()].double().T)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"in_features": 66}, r"packed_activations must have shape \[..., 33\]; got \[2, 32\]"),
        ({"out_features": 5}, r"packed_weight_indices must have shape \[160\] or \[5, 32\]; got \[128\]"),
        ({"bias": torch.ones(3)}, r"bias must have shape \[4\]"),
        ({"output_dtype": torch.int32}, "output_dtype must be"),
        ({"weight_scale": "1"}, "weight_scale must be a number"),
        ({"activation_scale": 1e60}, "activation_scale must be finite"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    x, w, book = integers(0, 256, 2, 32), integers(0, 256, 128), integers(-128, 128, 16)
    with pytest.raises(kgen.KgenError, match=message):
        multiply(x, w, torch.ones(2), torch.ones(4), book, book, 64, **changes)


def test_a_block_that_does_not_divide_k_is_refused():
    with pytest.raises(kgen.KgenError, match="inv_sqrt_block must be .* divides K = 96; got 0.125"):
        quantize_activations_packed_w4(
            normal(1, 96), *seeded_rotation(96), torch.zeros(15), inv_sqrt_block=0.125
        )


@pytest.mark.gpu
def test_the_originals_benchmark_hashes(fixtures):
    torch.manual_seed(0)  # the draws below are in the order in which the hashes were recorded
    for case in json.loads((fixtures / "vectors/orbitquant-sha256.json").read_text()):
        m, n, k = case["m"], case["n"], case["k"]
        x = torch.randint(256, (m, k // 2), dtype=torch.uint8, device="cuda")
        w = torch.randint(256, (n * k // 2,), dtype=torch.uint8, device="cuda")
        norms = torch.rand(m, device="cuda"), torch.rand(n, device="cuda", dtype=torch.bfloat16)
        book = torch.randint(-127, 128, (16,), device="cuda", dtype=torch.int8)
        y = multiply(x, w, *norms, book, book.flip(0), k)
        assert hashlib.sha256(y.cpu().view(torch.uint8).numpy().tobytes()).hexdigest() == case["sha256"]
