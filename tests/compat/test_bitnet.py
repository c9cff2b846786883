import pytest
import torch
from safetensors.torch import load_file

import kgen
from kgen.compat.bitnet import bitnet_int8xint2_linear, convert_weight_int8_to_int2
from tests.layers import integers, normal

# The original benchmark's layers, with the equal parts that its kernel gives each.
SHAPES = [
    (2560, 2560, 1),
    (3840, 2560, 3),
    (13824, 2560, 2),
    (2560, 6912, 1),
    (3200, 3200, 1),
    (4800, 3200, 6),
    (3200, 10240, 1),
    (20480, 3200, 2),
]


def expected_product(x, weight, s, ws, parts):
    by_row = ws[: len(parts)].float().repeat_interleave(torch.tensor(parts, device=ws.device))
    return (x.double() @ weight.double().T).float() / s.float() * by_row


@pytest.mark.parametrize(("name", "parts"), [("bitnet_gpu_int2", None), ("bitnet_gpu_int2_w13", [48, 48])])
def test_the_converters_checkpoints_decode_and_repack(anywhere, fixtures, name, parts):
    stored = load_file(fixtures / "checkpoints" / name / "model.safetensors", anywhere)
    weight = load_file(fixtures / "checkpoints" / name / "expected.safetensors", anywhere)["weight"]
    identity, one = torch.eye(384, dtype=torch.int8, device=anywhere), torch.ones(1, device=anywhere)
    y = bitnet_int8xint2_linear(
        identity, stored["layer.weight"], one, stored["layer.weight_scale"], parts=parts
    )
    assert torch.equal(y.T, weight)
    assert torch.equal(convert_weight_int8_to_int2(weight.sign().to(torch.int8)), stored["layer.weight"])


@pytest.mark.parametrize("tokens", [(), (0,), (1,), (2, 3), (70,)], ids=str)
def test_any_tokens_with_their_own_scales_and_unequal_parts(anywhere, tokens):
    weight, x = integers(-2, 2, 48, 288, device=anywhere), integers(-128, 128, *tokens, 288, device=anywhere)
    s, ws = 1 + normal(*tokens, 1, device=anywhere).abs(), normal(4, device=anywhere)
    ret = torch.empty(*tokens, 48, dtype=torch.bfloat16, device=anywhere)
    assert (
        bitnet_int8xint2_linear(x, convert_weight_int8_to_int2(weight), s, ws, ret, parts=[30, 9, 9]) is ret
    )
    assert torch.equal(ret, expected_product(x, weight, s, ws, [30, 9, 9]).bfloat16())


def test_a_misaligned_weight_and_one_scale_for_all_tokens(anywhere):
    weight, x = integers(-2, 2, 48, 288, device=anywhere), integers(-128, 128, 2, 3, 288, device=anywhere)
    packed = x.new_empty(1 + 48 * 72)[1:].view(48, 72).copy_(convert_weight_int8_to_int2(weight))
    s, ws = normal(1, device=anywhere), normal(3, device=anywhere)
    y = bitnet_int8xint2_linear(x, packed, s, ws, parts=(30, 9, 9))
    assert torch.equal(y, expected_product(x, weight, s, ws, [30, 9, 9]).bfloat16())


def check_default_parts(n, k, count, device):
    weight, x = integers(-1, 2, n, k, device=device), integers(-128, 128, 1, k, device=device)
    s, ws = normal(1, device=device), normal(6, device=device)
    y = bitnet_int8xint2_linear(x, convert_weight_int8_to_int2(weight), s, ws)
    assert torch.equal(y, expected_product(x, weight, s, ws, [n // count] * count).bfloat16())


def test_the_fused_attention_layer_splits_in_three():
    check_default_parts(*SHAPES[1], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k", "count"), SHAPES)
def test_the_originals_shapes_are_exact(n, k, count):
    check_default_parts(n, k, count, "cuda")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input0": torch.ones(2, 64)}, "input0 must be torch.int8; got torch.float32"),
        ({"input1": integers(-1, 2, 16, 64)}, r"input1 must have shape \[N, K / 4\] with K = 64"),
        ({"input1": integers(-1, 2, 20, 16)}, "input1 must fill BitNet's tiles.* got N = 20"),
        ({"s": torch.ones(3)}, r"s must have shape \[2\] or hold one value; got \[3\]"),
        ({"parts": [8, 9]}, "parts must add up to N = 16"),
        ({"parts": [8, 8]}, "ws must hold a scale for each of the parts"),
        ({"ret": torch.ones(1, 16)}, r"ret must have shape \[2, 16\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = {"input0": integers(-1, 2, 2, 64), "input1": integers(-1, 2, 16, 16), "s": torch.ones(1)}
    with pytest.raises(kgen.KgenError, match=message):
        bitnet_int8xint2_linear(**good | {"ws": torch.ones(1)} | changes)


def test_weights_beyond_two_bits_are_refused():
    with pytest.raises(kgen.KgenError, match="weight must be from -2 to 1"):
        convert_weight_int8_to_int2(integers(-1, 3, 16, 32))


def test_an_output_that_autograd_watches_is_refused(anywhere):
    weight, x = integers(-2, 2, 16, 32, device=anywhere), integers(-128, 128, 1, 32, device=anywhere)
    one, ret = torch.ones(1, device=anywhere), torch.zeros(1, 16, device=anywhere, requires_grad=True)
    arguments = x, convert_weight_int8_to_int2(weight), one, one, ret
    with pytest.raises(kgen.KgenError, match="ret must not require grad"):
        bitnet_int8xint2_linear(*arguments, parts=[16])
    assert not ret.any()
    with torch.no_grad():
        bitnet_int8xint2_linear(*arguments, parts=[16])
    assert torch.equal(ret, expected_product(x, weight, one, one, [16]))
