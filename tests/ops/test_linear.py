"""kgen.linear and quantize_activation: odd arguments give the right answer, and wrong ones a named error."""

import pytest
import torch

import kgen
from kgen.quant import reference
from tests.layers import assert_matches_reference, normal, random_weight

FAMILIES = ["w4a4", "w2a8", "w3a16", "fp8"]
N, K = 40, 256


def rewrapped(x, **changes):
    parts = {"values": x.values, "scales": x.scales, "format": x.format, "dtype": x.dtype}
    return kgen.Activation(**parts | changes)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 37)])
@pytest.mark.parametrize("scheme", FAMILIES)
def test_tokens_may_have_any_number_of_dimensions(device, scheme, n, k):
    w, bias = random_weight(scheme, n, k, device), normal(n, device=device)
    for tokens in (), (2, 1, 35):
        x = normal(*tokens, k, device=device)
        y = kgen.linear(x, w, bias)
        assert_matches_reference(y, x, w, bias)
        if scheme != "w3a16":
            assert_matches_reference(kgen.linear(kgen.quantize_activation(x, w), w, bias), x, w, bias)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_the_longest_row(device, scheme):
    w, x = random_weight(scheme, 8, 131071, device), normal(1, 131071, device=device)
    assert_matches_reference(kgen.linear(x, w), x, w)


@pytest.mark.parametrize("m", [1, 33])
@pytest.mark.parametrize("scheme", ["w2a8", "w8a8"])
def test_the_largest_sum_does_not_overflow(device, scheme, m):
    k, least = 131071, -(1 << kgen.Format(scheme).bits - 1)
    codes, ones = torch.full((1, k), least, device=device), torch.ones(m, device=device)
    values = torch.full((m, k), -128, dtype=torch.int8, device=device)
    w = kgen.Weight.from_codes(scheme, codes, ones[:1])
    assert (kgen.linear(kgen.Activation(values, ones, scheme, torch.float32), w) == -128 * least * k).all()


@pytest.mark.parametrize(("k", "block_size"), [(16384, 8192), (49152, None), (65536, None)])
def test_hadamard_blocks_wider_than_a_span(device, k, block_size):
    w, x = random_weight("w4a4", 1, k, device, block_size=block_size), normal(2, k, device=device)
    made, expected = kgen.quantize_activation(x, w), reference.quantize_activation(x, w._plain())
    assert (made.values != expected.values).sum() <= 8  # a value on a boundary may fall on either side
    torch.testing.assert_close(made.scales, expected.scales)


@pytest.mark.parametrize("m", [3, 70])
def test_the_spare_nibble_of_an_odd_row_is_ignored(device, m):
    w = random_weight("w4a4", 3, 37, device)
    x = kgen.quantize_activation(normal(m, 37, device=device), w)
    values = x.values.clone()
    values[:, -1] |= 0xF0
    assert torch.equal(kgen.linear(rewrapped(x, values=values), w), kgen.linear(x, w))


@pytest.mark.parametrize("m", [8, 129])
@pytest.mark.parametrize("scheme", ["w4a4", "w8a8", "fp8"])
def test_an_activation_wrapped_by_hand_may_be_any_view(device, scheme, m):
    w = random_weight(scheme, N, K, device)
    x = kgen.quantize_activation(normal(m, K, device=device), w)
    y = kgen.linear(x, w)

    def spread(t):  # every other element, off alignment
        return torch.stack((t, t), dim=-1)[..., 1]

    def repeated(t):
        return t[:1].expand_as(t)

    values = x.values.view(torch.uint8)
    for view, expected in (spread, y), (repeated, repeated(y)):
        wrapped = rewrapped(x, values=view(values).view(x.values.dtype), scales=view(x.scales))
        assert torch.equal(kgen.linear(wrapped, w), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_bias_may_be_one_value_expanded(device, dtype):
    w, x = random_weight("w8a8", N, K, device), normal(8, K, device=device)
    bias = normal(2, device=device, dtype=dtype)[1].expand(N)
    assert_matches_reference(kgen.linear(x, w, bias), x, w, bias)


@pytest.mark.parametrize("m", [8, 129])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_out_may_overlap_x_or_the_bias(device, scheme, m):
    w, base = random_weight(scheme, K, K, device), normal(2 * m + 1, K, device=device)
    expected = kgen.linear(base[:m], w, base[2 * m - 1])
    for start in 0, 1, m:
        copy = base.clone()
        out = copy[start : start + m]
        assert kgen.linear(copy[:m], w, copy[2 * m - 1], out=out) is out
        assert torch.equal(out, expected)


@pytest.fixture(params=[False, True], ids=["direct", "through the operator"])
def bias(request, device):
    """A bias that requires grad sends the call through the operator, which must take and refuse the same."""
    return normal(N, device=device).requires_grad_(request.param)


def test_an_activation_serves_any_weight_that_can_read_it(device, bias):
    x = normal(8, K, device=device)
    static = kgen.Weight.from_codes(
        "w8a8", normal(N, K, device=device).to(torch.int8), torch.ones(N, device=device), input_scale=0.5
    )
    pairs = [
        (random_weight("w2a8", 8, K, device), random_weight("w8a8", N, K, device)),
        (random_weight("w8a8", 8, K, device), static),
        (random_weight("fp8", 8, K, device, ue8m0=True), random_weight("fp8", N, K, device)),
        (random_weight("w4a4", 8, K, device), random_weight("w4a4", N, K, device)),
    ]
    for maker, w in pairs:
        made = kgen.quantize_activation(x, maker)
        assert_matches_reference(kgen.linear(made, w, bias), made, w, bias)


def test_an_activation_that_a_weight_would_misread_is_refused(device, bias):
    def made_for(scheme, k=K, **options):
        return kgen.quantize_activation(
            normal(8, k, device=device), random_weight(scheme, 8, k, device, **options)
        )

    narrow = made_for("w4a4", block_size=64)
    for x, scheme, message in [
        (narrow, "w4a4", "w's rotation"),
        (made_for("w4a4", K - 1), "w4a4", "w's rotation"),  # as many bytes to a row
        (rewrapped(narrow), "w4a4", "blocks of 256"),
        (made_for("w8a8", 128), "w8a8", "256"),
        (made_for("w8a8"), "fp8", "must be"),
        (made_for("w8a8"), "w4a16", "must"),
        (made_for("fp8", activation_scale="token"), "fp8", "must"),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            kgen.linear(x, random_weight(scheme, N, K, device), bias)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", lambda x: x.tolist(), TypeError, "x must be a torch.Tensor; got list"),
        ("x", lambda x: x.float(), TypeError, "x must be .* got torch.float32"),
        ("x", lambda x: x.to_sparse(), TypeError, "x must be a dense"),
        ("x", lambda x: x[0, 0], ValueError, r"x must have shape \[..., 256\]; got \[\]"),
        ("x", lambda x: x.T, ValueError, r"got \[256, 8\]"),
        ("x", lambda x: x.to("meta"), ValueError, "x must be on .* got meta"),
        ("x", lambda x: x[0].expand(1 << 25, K), ValueError, "at most 16777216 tokens"),
        ("w", lambda x: x, TypeError, "w must be a kgen.Weight; got Tensor"),
        ("bias", lambda x: 1.0, TypeError, "bias must be a torch.Tensor; got float"),
        ("bias", lambda x: x[0, :N].int(), TypeError, "bias must be .* got torch.int32"),
        ("bias", lambda x: x[:1, :N], ValueError, r"bias must have shape \[40\]"),
        ("out", lambda x: x, ValueError, r"out must have shape \[8, 40\]"),
        ("out", lambda x: x.new_empty(8, N).double(), TypeError, "out must be .* got torch.float64"),
        ("out", lambda x: x.new_empty(8, N).requires_grad_(), ValueError, "out must not require grad"),
        ("out_dtype", lambda x: torch.int8, TypeError, "out_dtype must be"),
        ("out_dtype", lambda x: [x.dtype], TypeError, "out_dtype must be"),
    ],
)
def test_a_wrong_argument_is_named(device, name, value, error, message):
    x = normal(8, K, device=device)
    with pytest.raises(error, match=message) as raised:
        kgen.linear(**{"x": x, "w": random_weight("w4a16", N, K, device), name: value(x)})
    assert isinstance(raised.value, kgen.KgenError)


def test_out_and_out_dtype_must_agree(device):
    w, x = random_weight("w8a8", N, K, device), normal(8, K, device=device)
    with pytest.raises(kgen.KgenError, match="out must be torch.float32; got torch.bfloat16"):
        kgen.linear(x, w, out=x.new_empty(8, N), out_dtype=torch.float32)


def test_quantize_activation_names_what_is_wrong(device):
    w, x = random_weight("w8a8", N, K, device), normal(8, K, device=device)
    for arguments, message in [
        ((x, random_weight("w4a16", N, K, device)), "w must quantize"),
        ((x, "w8a8"), "w must be a kgen.Weight"),
        ((x[0, 0], w), "x must have shape"),
        ((kgen.quantize_activation(x, w), w), "got Activation"),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            kgen.quantize_activation(*arguments)


@pytest.mark.parametrize("m", [2, 67, 131])
@pytest.mark.parametrize(("start", "pitch"), [(0, 132), (1, 132), (4, 136), (0, 133)])
def test_block_scales_give_the_same_bits_whether_or_not_a_bulk_copy_can_take_them(device, m, start, pitch):
    w = random_weight("fp8", N, K, device)
    x = kgen.quantize_activation(normal(m, K, device=device), w)
    kernel = kgen.get_kernel("fp8", 131, N, K, device=device)
    memory = torch.full((start + pitch + m,), torch.nan, device=device)
    moved = memory.as_strided((m, 2), (1, pitch), start).copy_(x.scales)
    expected = kernel(rewrapped(x, scales=x.scales.contiguous()), w)
    assert_matches_reference(expected, x, w)
    assert torch.equal(kernel(rewrapped(x, scales=moved), w), expected)
    assert x.scales.stride(1) % 4 == 0
