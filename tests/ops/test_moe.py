"""A whole mixture-of-experts layer."""

import pytest
import torch
import torch.nn.functional as F

import kgen
from kgen import Weight, prebuild
from kgen.formats import Format
from kgen.jit.program import HOPPER
from kgen.kernels.epilogues import gated
from kgen.kernels.problem import Problem
from tests.emulator import emulated
from tests.layers import KINDS, integers, normal, relative_error

E, HIDDEN, INNER = 9, 200, 72


def stacks(scheme, device="cpu", count=E):
    shapes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    return [kgen.quantize(normal(count, *shape, seed=1) / 12, scheme).to(device) for shape in shapes]


def routing(tokens, top_k, device="cpu", seed=0, count=E):
    weights, experts = normal(tokens, count, dtype=torch.float32, seed=seed).softmax(-1).topk(top_k)
    return experts.to(device), weights.to(device)


def by_expert(x, experts, weights, one_expert):
    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in range(E):
        tokens, slots = (experts == expert).nonzero().T
        y.index_add_(0, tokens, one_expert(x[tokens], expert).double() * weights[tokens, slots, None])
    return y


def in_float64(x, gate_up, down, experts, weights, biases=(None, None)):
    matrices = gate_up.dequantize().double(), down.dequantize().double()

    def one_expert(rows, expert):
        first, second = (0 if bias is None else bias[expert] for bias in biases)
        gate, up = (rows.double() @ matrices[0][expert].T + first).chunk(2, -1)
        return F.silu(gate) * up @ matrices[1][expert].T + second

    return by_expert(x, experts, weights, one_expert)


def in_separate_calls(x, gate_up, down, experts, weights, biases):
    def product(rows, w, bias, expert):
        offsets = (torch.arange(E + 1, device=x.device) > expert).int() * len(rows)
        return kgen.grouped_linear(rows, w, offsets, bias)

    def one_expert(rows, expert):
        gate, up = product(rows, gate_up, biases[0], expert).chunk(2, -1)
        return product(F.silu(gate) * up, down, biases[1], expert)

    return by_expert(x, experts, weights, one_expert).to(x.dtype)


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("scheme", KINDS, ids=str)
def test_it_is_as_near_to_float64_as_the_separate_calls(device, scheme, tokens):
    layer = normal(tokens, HIDDEN, device=device), *stacks(scheme, device), *routing(tokens, 3, device)
    biases = normal(E, 2 * INNER, device=device) / 4, normal(HIDDEN, E, device=device).T / 4
    y, exact = kgen.moe(*layer, biases=biases), in_float64(*layer, biases)
    assert y.shape == (tokens, HIDDEN) and y.dtype == torch.bfloat16
    apart = relative_error(in_separate_calls(*layer, biases), exact)
    tokens_type = layer[1]._weights.activations.value_dtype
    assert (
        relative_error(y, exact)
        <= 1.1 * apart
        < {"uint8": 0.25, "float8_e4m3fn": 0.06}.get(tokens_type, 0.02)
    )


@pytest.mark.parametrize("on_kernels", [True, False])
@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_expert_that_does_not_exist_adds_nothing(request, on_kernels, tokens, dtype):
    device = request.getfixturevalue("device") if on_kernels else "cpu"
    x, (gate_up, down) = normal(tokens, HIDDEN, device=device), stacks("w8a8", device)
    experts, weights = routing(tokens, 2, device)
    limits, biases = torch.iinfo(dtype), (None, normal(E, HIDDEN, device=device))
    wild = torch.tensor([-1, E, limits.min, limits.max, limits.max // 2 + 2], device=device).expand(
        tokens, -1
    )
    mixed = torch.cat([wild[:, :3], experts, wild[:, 3:]], 1).to(dtype)
    spoiled = F.pad(weights, (3, 2), value=torch.nan)
    expected = kgen.moe(x, gate_up, down, experts, weights, biases=biases)
    assert expected.any() and torch.equal(kgen.moe(x, gate_up, down, mixed, spoiled, biases=biases), expected)
    assert not kgen.moe(x, gate_up, down, mixed[:, :3], spoiled[:, :3], biases=biases).any()


@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_every_choice_may_be_one_expert(device, scheme):
    experts, weights = routing(150, 4, device)
    layer = normal(150, HIDDEN, device=device), *stacks(scheme, device), experts.fill_(E - 1), weights.half()
    assert relative_error(kgen.moe(*layer), in_float64(*layer)) < (0.06 if scheme == "fp8" else 0.01)


@pytest.mark.parametrize("shape", [(), (2, 5)])
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a4"])
def test_tokens_may_be_quantized_already_and_have_any_leading_shape(device, scheme, shape):
    x, (gate_up, down) = normal(*shape, HIDDEN, device=device), stacks(scheme, device)
    experts, weights = (each.view(*shape, 2) for each in routing(x.numel() // HIDDEN, 2, device))
    y = kgen.moe(kgen.quantize_activation(x, gate_up), gate_up, down, experts, weights)
    flat, rest = x.view(-1, HIDDEN), (gate_up, down, experts.view(-1, 2), weights.view(-1, 2))
    assert torch.equal(y, kgen.moe(kgen.quantize_activation(flat, gate_up), *rest).view(x.shape))
    exact = in_float64(flat, *rest)
    assert relative_error(y.view(-1, HIDDEN), exact) < 1.1 * relative_error(kgen.moe(flat, *rest), exact)
    # Floats may run on the other mainloop. A GPU's FP8 sums then differ a little, which flips codes.
    if (scheme, device) != ("fp8", "cuda"):
        y = kgen.moe(kgen.quantize_activation(x, gate_up), gate_up, down, experts, weights, activation="gelu")
        expected = kgen.moe(flat, *rest, activation="gelu")
        assert y.shape == x.shape and relative_error(y.view(-1, HIDDEN), expected) < 0.004


@pytest.mark.parametrize("tokens", [1, 12])
def test_act_order_experts(device, tokens):
    def stack(n, k):
        g_idx = torch.randperm(k, generator=torch.Generator().manual_seed(0)) // 32
        scales, codes = normal(n, -(-k // 32)).abs() / 50, integers(0, 16, E, n, k)
        options = {"g_idx": g_idx, "group_size": 32, "symmetric": True}
        return Weight.stack([Weight.from_codes("w4a16", each, scales, **options) for each in codes]).to(
            device
        )

    weights = stack(2 * INNER, HIDDEN), stack(HIDDEN, INNER)
    layer = normal(tokens, HIDDEN, device=device), *weights, *routing(tokens, 2, device)
    assert relative_error(kgen.moe(*layer), in_float64(*layer)) < 0.01


def test_no_tokens_and_no_choices(device):
    x, pair, (experts, weights) = (
        normal(2, HIDDEN, device=device),
        stacks("fp8", device),
        routing(2, 2, device),
    )
    assert kgen.moe(x[:0], *pair, experts[:0], weights[:0]).shape == (0, HIDDEN)
    assert torch.equal(kgen.moe(x, *pair, experts[:, :0], weights[:, :0]), torch.zeros_like(x))


@pytest.mark.parametrize("scheme", ["w4a16", "fp8", "w4a4"])
def test_prebuild_holds_all_that_it_launches(emulator, scheme):
    first = Problem(Format(scheme), 2 * INNER, HIDDEN, HOPPER, experts=E, epilogue=gated("silu"))
    problems = first, Problem(Format(scheme), HIDDEN, INNER, HOPPER, experts=E)
    built = {each.source for problem in problems for each in prebuild.programs_of(problem)}
    pair = stacks(scheme)
    with emulated() as gpu:
        for tokens in 1, 40:
            kgen.moe(normal(tokens, HIDDEN), *pair, *routing(tokens, 2))
    assert {each.source for each in gpu.launched} <= built
    assert scheme != "w4a16" or len(gpu.launched) == 3 + 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 3000])
@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_a_graph_replays_with_new_routing(scheme, tokens):
    x, pair, chosen = (
        normal(tokens, HIDDEN, device="cuda"),
        stacks(scheme, "cuda"),
        routing(tokens, 3, "cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kgen.moe(x, *pair, *chosen)
    for seed in range(1, 4):
        for held, new in zip(chosen, routing(tokens, 3, seed=seed)):
            held.copy_(new)
        graph.replay()
        assert torch.equal(y, kgen.moe(x, *pair, *chosen))
        assert relative_error(y, in_float64(x, *pair, *chosen)) < (0.06 if scheme == "fp8" else 0.01)


def test_it_compiles_once_for_every_m_and_refuses_a_gradient():
    pair, bias = stacks("fp8"), normal(E, 2 * INNER)

    def layer(x, experts, weights):
        tokens = kgen.quantize_activation(x, pair[0])
        return kgen.moe(tokens, *pair, experts, weights, activation="clamped_swiglu", biases=(bias, None))

    few, more = ((normal(m, HIDDEN), *routing(m, 2)) for m in (3, 11))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*few), layer(*few))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*more), layer(*more))
    few[2].requires_grad_()
    with pytest.raises(kgen.KgenError, match="no gradient"):
        layer(*few).sum().backward()


GOOD = dict(
    zip(["x", "gate_up", "down", "experts", "weights"], [normal(4, HIDDEN), *stacks("w8a8"), *routing(4, 2)])
)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": normal(4, INNER)}, r"x must have shape \[..., 200\]"),
        ({"x": GOOD["x"].float(), "down": stacks("w4a16")[1]}, "x must be bfloat16 or float16 for down's"),
        ({"gate_up": None}, "gate_up must be a kgen.Weight"),
        ({"down": kgen.quantize(normal(HIDDEN, INNER), "w8a8")}, r"down must have shape \[E, N, K\]"),
        ({"down": GOOD["gate_up"]}, r"must have shapes \[E, 2 I, K\] and \[E, N, I\]"),
        ({"down": GOOD["down"].shard(0, 0, 2)}, r"got \[9, 144, 200\] and \[2, 200, 72\]"),
        ({"experts": GOOD["weights"]}, "experts must be torch.int32 or torch.int64"),
        ({"experts": GOOD["experts"][:3]}, r"experts must have shape \[4, top_k\]"),
        ({"weights": GOOD["weights"][:, :1]}, r"weights must have shape \[4, 2\]"),
        ({"activation": "relu"}, "activation must be one of"),
        ({"biases": normal(E, HIDDEN)}, "biases must be a pair"),
        ({"biases": (None, normal(HIDDEN))}, r"biases\[1\] must have shape \[9, 200\]"),
    ],
)
def test_what_is_wrong_is_named_before_any_launch(emulator, changed, message):
    with emulated() as gpu, pytest.raises(kgen.KgenError, match=message):
        kgen.moe(**GOOD | changed)
    assert not gpu.launched
