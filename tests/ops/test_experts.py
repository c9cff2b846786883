"""grouped_linear and stacks of experts. The sweeps check every tiling; these check what surrounds them."""

import copy
import pickle

import pytest
import torch

import kgen
from kgen import Weight, prebuild
from kgen.formats import Format, weight_format
from kgen.formats.format import as_format
from kgen.jit.program import HOPPER
from kgen.kernels.problem import Problem
from kgen.quant import reference
from tests.emulator import emulated
from tests.layers import DEFAULTS, KINDS, normal, random_layer, relative_error

N, K = 40, 200
COUNTS = [3, 0, 70, 1, 0, 9]


def experts(format, count=6, device="cpu", n=N):
    format = Format(format) if isinstance(format, str) else format
    return Weight._from_experts(count, lambda seed: random_layer(format, n, K, seed)).to(device)


def offsets_of(counts, device="cpu"):
    return torch.tensor([0, *counts]).cumsum(0).to(device, torch.int32)


def one_by_one(x, w, counts, bias=None):
    """What a loop over dense layers gives."""
    parts = enumerate(x.split(counts))
    return torch.cat(
        [reference.linear(own, w._plain(e), None if bias is None else bias[e]) for e, own in parts]
    )


def assert_close(y, expected, scheme):
    assert y.shape == expected.shape and y.dtype == expected.dtype
    weights = weight_format(as_format(scheme))
    exact = weights.activations.value_dtype == "int8" and not weights.promoted
    assert torch.equal(y, expected) if exact else relative_error(y, expected) < 0.006


@pytest.mark.parametrize("scheme", KINDS, ids=str)
def test_each_run_of_rows_meets_its_expert(device, scheme):
    w, x = experts(scheme, device=device), normal(sum(COUNTS), K, device=device)
    bias = normal(N, len(COUNTS), device=device).T
    assert_close(
        kgen.grouped_linear(x, w, offsets_of(COUNTS, device), bias), one_by_one(x, w, COUNTS, bias), scheme
    )


@pytest.mark.parametrize("on_kernels", [True, False])
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8", "w4a4"])
def test_rows_gather_tokens_and_a_missing_token_gives_the_bias(request, on_kernels, scheme):
    device = request.getfixturevalue("device") if on_kernels else "cpu"
    w, x, bias = experts(scheme, device=device), normal(7, K, device=device), normal(6, N, device=device)
    rows = (torch.arange(sum(COUNTS), device=device) * 5 % 7).int()
    picked = x[rows]
    rows[1], rows[5], picked[1], picked[5] = -1, 7, 0, 0
    for tokens in [x] if scheme == "w4a16" else [x, kgen.quantize_activation(x, w)]:
        y = kgen.grouped_linear(tokens, w, offsets_of(COUNTS, device), bias, rows=rows)
        assert_close(y, one_by_one(picked, w, COUNTS, bias), scheme)
        assert torch.equal(y[1], bias[0]) and torch.equal(y[5], bias[2])


def test_hundreds_of_experts_that_are_mostly_idle(device):
    counts = [(3 + e % 11) * (e % 37 == 0 or e == 199) for e in range(200)]
    w, x = experts("w4a8", 200, device, n=8), normal(sum(counts), K, device=device)
    assert_close(kgen.grouped_linear(x, w, offsets_of(counts, device)), one_by_one(x, w, counts), "w4a8")


@pytest.mark.parametrize("m", [12, 700])
@pytest.mark.parametrize(
    "offsets",
    [[5, 2, 9, 1, 4000, 0, 7], [-(2**31), 2**31 - 1] * 3 + [0], [2**31 - 1] * 7, [0, 700, 0, 700, 0, 700, 0]],
)
def test_wild_offsets_stay_in_bounds_and_a_row_is_some_experts_or_untouched(device, m, offsets):
    w, x = experts("w4a8", device=device), normal(m, K, device=device)
    whole = torch.full((m + 600, N), 7.0, dtype=x.dtype, device=device)
    out = whole[300:-300]
    kgen.grouped_linear(x, w, torch.tensor(offsets, dtype=torch.int32, device=device), out=out)
    assert (whole[:300] == 7).all() and (whole[-300:] == 7).all()
    possible = torch.stack([torch.full_like(out, 7), *(reference.linear(x, w._plain(e)) for e in range(6))])
    assert (possible == out).any(0).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_of_no_expert_are_left_as_they_were(device, transposed):
    w, x = experts("w8a8", 2, device), normal(20, K, device=device)
    out = torch.full((N, 20) if transposed else (20, N), 7.0, dtype=x.dtype, device=device)
    out = out.T if transposed else out
    assert kgen.grouped_linear(x, w, torch.tensor([2, 5, 17], device=device).int(), out=out) is out
    assert (out[:2] == 7).all() and (out[17:] == 7).all()
    assert torch.equal(out[2:17], one_by_one(x[2:17], w, [3, 12]))


def test_no_rows(device):
    w, x = experts("w4a16", 2, device), normal(4, K, device=device)
    offsets, none = offsets_of([0, 0], device), torch.empty(0, dtype=torch.int32, device=device)
    assert (
        kgen.grouped_linear(x[:0], w, offsets).shape
        == kgen.grouped_linear(x, w, offsets, rows=none).shape
        == (0, N)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_graph_replays_with_new_routing(scheme):
    w, x = experts(scheme, device="cuda"), normal(sum(COUNTS), K, device="cuda")
    offsets, rows = offsets_of(COUNTS, "cuda"), torch.arange(len(x), device="cuda").int()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kgen.grouped_linear(x, w, offsets, rows=rows)
    for counts in COUNTS, COUNTS[::-1], [0, 0, 0, 0, 0, len(x)]:
        offsets.copy_(offsets_of(counts))
        rows.copy_(rows.roll(3))
        graph.replay()
        assert_close(y, one_by_one(x[rows], w, counts), scheme)


def test_it_compiles_whole_and_refuses_a_gradient():
    w, x, offsets = experts("w8a8"), normal(9, K), offsets_of(COUNTS)
    rows = (torch.arange(sum(COUNTS)) % 9).int()
    compiled = torch.compile(kgen.grouped_linear, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, w, offsets, rows=rows), one_by_one(x[rows], w, COUNTS))
    operands = w._operands.storage, w._operands.description
    arguments = x, None, x.dtype, *operands, None, x.dtype, offsets, rows, None
    torch.library.opcheck(torch.ops.kgen.grouped_linear.default, arguments)
    with pytest.raises(kgen.KgenError, match="no gradient"):
        kgen.grouped_linear(x.requires_grad_(), w, offsets, rows=rows).sum().backward()


@pytest.mark.parametrize("scheme", ["w4a4", "fp8", "mxfp4"])
def test_prebuild_holds_all_that_a_call_launches(emulator, scheme):
    built = prebuild.programs_of(Problem(Format(scheme), N, K, HOPPER, experts=2), max_m=1)
    w, x = experts(scheme, 2), normal(3, K)
    with emulated() as gpu:
        for m in 2, 300:
            kgen.grouped_linear(x, w, offsets_of([1, m - 1]), rows=torch.zeros(m, dtype=torch.int32))
    assert gpu.launched and {each.source for each in gpu.launched} <= {each.source for each in built}


@pytest.mark.parametrize("format", DEFAULTS, ids=str)
def test_a_stack_keeps_its_values_through_every_operation(format):
    floats = normal(3, 256, K, dtype=torch.float32)
    w, singles = kgen.quantize(floats, format), [kgen.quantize(each, format) for each in floats]
    values = torch.stack([single.dequantize() for single in singles])
    assert w.shape == (3, 256, K) and w.format == format
    reloaded = Weight.from_state_dict(w.state_dict())
    for same in w, Weight.stack(singles), reloaded, copy.deepcopy(w), pickle.loads(pickle.dumps(w)):
        assert torch.equal(same.dequantize(), values)
    assert torch.equal(w.shard(0, 1, 3).dequantize(), values[1:])
    halves = w.shard(1, 128, 256), w.shard(-2, 0, 128)
    assert torch.equal(Weight.cat(halves).dequantize(), values.roll(128, 1))
    if format.scheme != "w4a4":
        assert torch.equal(w.shard(2, 128, 190).dequantize(), values[..., 128:190])
    assert torch.equal(reloaded.copy_(Weight.stack(singles[::-1])).dequantize(), values.flip(0))


def test_a_stack_widens_narrow_scales():
    narrow, wide = (kgen.quantize(normal(N, K), "w4a16", scale_bits=bits) for bits in (16, 32))
    both = Weight.stack([narrow, wide])
    assert both.format == wide.format and torch.equal(both.dequantize()[0], narrow.dequantize())


def test_experts_join_whether_or_not_their_tensor_scales_tie():
    gate, up = normal(2, 3, 16, 128)
    up[0] = gate[0].flip(0)
    parts = [kgen.quantize(each, "fp8", weight_scale="tensor") for each in (gate, up)]
    assert torch.equal(Weight.cat(parts).dequantize(), torch.cat([part.dequantize() for part in parts], 1))


def static(scale):
    return Weight.from_codes("w8a8", torch.ones(2, 8, dtype=torch.int8), torch.ones(2), input_scale=scale)


STACK, X, OFFSETS = experts("w8a8", 2), normal(4, K), offsets_of([1, 3])
DENSE = kgen.quantize(normal(N, K), "w8a8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kgen.linear(X, STACK), "got 2 experts: use kgen.grouped_linear"),
        (lambda: kgen.Linear(STACK), r"w must have shape \[N, K\]"),
        (lambda: kgen.grouped_linear(X, DENSE, OFFSETS), r"shape \[E, N, K\].*use kgen.linear"),
        (lambda: kgen.grouped_linear(X, STACK, OFFSETS.long()), "offsets must be torch.int32"),
        (lambda: kgen.grouped_linear(X, STACK, OFFSETS[1:]), r"offsets must have shape \[3\]"),
        (lambda: kgen.grouped_linear(X[None], STACK, OFFSETS), r"x must have shape \[tokens, K\]"),
        (lambda: kgen.grouped_linear(X, STACK, OFFSETS, normal(N)), r"bias must have shape \[2, 40\]"),
        (lambda: kgen.grouped_linear(X, STACK, OFFSETS, rows=OFFSETS[None]), r"rows must have shape \[M\]"),
        (lambda: kgen.grouped_linear(X[:0], STACK, OFFSETS, rows=OFFSETS), "x must have a token"),
        (lambda: kgen.grouped_linear(X, STACK, OFFSETS, out=normal(3, N)), r"out must have shape \[4, 40\]"),
        (lambda: kgen.quantize(torch.ones(0, 4, 4), "w8a8"), "E of weight must be from 1"),
        (lambda: Weight.stack([DENSE, DENSE.shard(0, 0, 5)]), r"weights\[1\] must be .* shape \[40, 200\]"),
        (lambda: Weight.stack([STACK]), r"weights\[0\] must be .* shape \[40, 200\]"),
        (lambda: Weight.stack([static(1.0), static(2.0)]), "expert 1 must have the same static input scale"),
        (lambda: Weight.cat([STACK, DENSE]), r"weights\[1\] must have 2 experts"),
        (lambda: Weight.from_state_dict(STACK.state_dict() | {"scales": X}), "first dimension of E = 2"),
    ],
)
def test_what_is_wrong_is_named(call, message):
    with pytest.raises(kgen.KgenError, match=message):
        call()


def test_weights_over_the_start_of_a_stack_are_not_taken_for_it(device):
    stack, x = experts("w4a16", 4, device), normal(3, K, device=device)
    first = Weight._from_plain(stack._plain(0))
    alias = first.with_tensors({name: tensor[0] for name, tensor in stack.tensors.items()})
    pair = stack.shard(0, 0, 2)
    pair_alias = pair.with_tensors({name: tensor[:2] for name, tensor in stack.tensors.items()})
    offsets = offsets_of([1, 2], device)
    expected = kgen.linear(x, first), kgen.grouped_linear(x, pair, offsets)
    x.requires_grad_()  # so that the calls go through the operators
    assert torch.equal(kgen.linear(x, alias), expected[0])
    assert torch.equal(kgen.grouped_linear(x, pair_alias, offsets), expected[1])
