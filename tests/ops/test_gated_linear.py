"""gated_linear, and gated Kernels. The sweeps check every tiling; these check what surrounds them."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import kgen
from kgen import prebuild
from kgen.formats import Format
from kgen.jit.program import HOPPER
from kgen.kernels.epilogues import gated
from kgen.kernels.problem import Problem
from kgen.quant import reference
from tests.emulator import emulated
from tests.layers import KINDS, normal, random_weight, relative_error, same_activation

N, K = 80, 200

GATES = {
    "silu": lambda gate, up: gate * gate.sigmoid() * up,
    "gelu": lambda gate, up: gate * (1 + (gate / 2**0.5).erf()) / 2 * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": lambda gate, up: (up.clamp(-7, 7) + 1) * F.silu(1.702 * gate.clamp(max=7)) / 1.702,
}


def unrounded(x, w, bias=None, activation="silu"):
    return GATES[activation](*reference.linear(x, w._plain(), bias, torch.float32).double().chunk(2, -1))


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("scheme", KINDS, ids=str)
def test_it_is_as_near_to_float64_as_the_separate_calls(device, scheme, m):
    w, bias, results = random_weight(scheme, N, K, device), normal(N, device=device), []
    for seed in range(1 + 15 // m):  # one token's few outputs may round either way by luck
        x = normal(m, K, device=device, seed=seed)
        x = kgen.quantize_activation(x, w) if scheme.scheme == "w4a4" else x  # its ties may differ
        gate, up = kgen.linear(x, w, bias).chunk(2, -1)
        y = kgen.gated_linear(x, w, bias)
        assert y.shape == (m, N // 2) and y.dtype == torch.bfloat16
        results.append((y, F.silu(gate) * up, unrounded(x, w, bias)))
    fused, separate, exact = map(torch.cat, zip(*results))
    assert relative_error(fused, exact) <= relative_error(separate, exact) < 0.02


@pytest.mark.parametrize("on_kernels", [True, False])
@pytest.mark.parametrize("activation", GATES)
def test_each_activation_over_its_whole_range(request, on_kernels, activation):
    device = request.getfixturevalue("device") if on_kernels else "cpu"
    gate = torch.cat(
        [torch.linspace(-9, 9, 120).sinh(), torch.linspace(-8, 8, 135), torch.tensor([torch.nan])]
    )
    bias = torch.cat([gate, 6 * normal(256, dtype=torch.float32)]).to(device)
    w, x = random_weight("w8a8", 512, 16, device), torch.zeros(1, 16, device=device)
    y, exact = kgen.gated_linear(x, w, bias, activation=activation), unrounded(x, w, bias, activation)
    torch.testing.assert_close(y.double(), exact, rtol=2e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a4", "w4a16"])
def test_quantize_for_gives_what_the_next_weight_takes(device, scheme):
    w, down = random_weight("w4a16", 2 * 160, K, device), random_weight(scheme, 24, 160, device)
    x = normal(2, 3, K, device=device)
    floats, made = kgen.gated_linear(x, w), kgen.gated_linear(x, w, quantize_for=down)
    if scheme == "w4a16":
        assert torch.equal(made, floats)
    else:
        assert same_activation(made, kgen.quantize_activation(floats, down))


def test_one_weight_serves_both_calls_and_out_is_written_in_place(device):
    w, x = random_weight("w8a8", N, K, device), normal(3, K, device=device)
    whole = torch.zeros(3, N, device=device)
    before = kgen.linear(x, w)
    assert kgen.gated_linear(x, w, out=whole[:, : N // 2]).data_ptr() == whole.data_ptr()
    assert relative_error(whole[:, : N // 2], unrounded(x, w)) < 1e-6 and not whole[:, N // 2 :].any()
    assert torch.equal(kgen.linear(x, w), before)
    assert kgen.gated_linear(x[:0], w).shape == (0, N // 2)


def test_kernels_are_held_gated_and_grouped(device):
    w, x = random_weight("w8a8", N, K, device), normal(3, K, device=device)
    stack, offsets = kgen.Weight.stack([w, w]), torch.tensor([0, 1, 3], device=device).int()
    expected = kgen.gated_linear(x, w, activation="gelu")
    dense, both = (kgen.get_kernel("w8a8", 3, N, K, experts=count, activation="gelu") for count in (0, 2))
    assert torch.equal(dense(x, w), expected) and torch.equal(both(x, stack, offsets), expected)
    assert torch.equal(pickle.loads(pickle.dumps(both))(x, stack, offsets), expected)
    grouped = kgen.get_kernel("w8a8", 3, N, K, experts=2)
    assert torch.equal(grouped(x, stack, offsets, rows=offsets[:1].repeat(3)), kgen.linear(x[[0, 0, 0]], w))
    compiled = torch.compile(lambda: (dense(x, w), both(x, stack, offsets)), fullgraph=True, backend="eager")
    assert all(torch.equal(each, expected) for each in compiled())
    with pytest.raises(kgen.KgenError, match=r"w must have shape \[2, 80, 200\]; got \[80, 200\]"):
        both(x, w, offsets)


def test_it_compiles_once_for_every_m_and_refuses_a_gradient():
    w, down = random_weight("w8a8", N, K, "cpu"), random_weight("w8a8", 8, N // 2, "cpu")

    def mlp(x):
        return kgen.linear(kgen.gated_linear(x, w, activation="gelu_tanh", quantize_for=down), down)

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(normal(3, K)), mlp(normal(3, K)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(normal(11, K)), mlp(normal(11, K)))
    with pytest.raises(kgen.KgenError, match="no gradient"):
        kgen.gated_linear(normal(2, K).requires_grad_(), w).sum().backward()


def test_prebuild_holds_all_that_it_launches(emulator):
    built = set(prebuild.programs_of(Problem(Format("fp8"), N, K, HOPPER, epilogue=gated("gelu"))))
    w = random_weight("fp8", N, K, "cpu")
    with emulated() as gpu:
        for m in 1, 40:
            kgen.gated_linear(normal(m, K), w, activation="gelu")
    assert gpu.launched and set(gpu.launched) <= built


W, X = random_weight("w8a8", N, K, "cpu"), normal(2, K)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: kgen.gated_linear(X, W, activation="relu"),
            "activation must be one of silu, .*; got 'relu'",
        ),
        (lambda: kgen.gated_linear(X, W, activation=None), "activation must be one of"),
        (lambda: kgen.gated_linear(X, W.shard(0, 0, 7)), "got N = 7"),
        (lambda: kgen.gated_linear(X, W, normal(N // 2)), r"bias must have shape \[80\]"),
        (lambda: kgen.gated_linear(X, W, out=normal(2, N)), r"out must have shape \[2, 40\]"),
        (lambda: kgen.gated_linear(X, W, quantize_for=W), "quantize_for must have K = 40"),
        (lambda: kgen.gated_linear(X, W, quantize_for="fp8"), "quantize_for must be a kgen.Weight"),
        (lambda: kgen.gated_linear(X, kgen.Weight.stack([W])), r"w must have shape \[N, K\]"),
        (lambda: kgen.get_kernel("w8a8", 1, 7, K, activation="silu"), "got N = 7"),
        (lambda: kgen.get_kernel("w8a8", 1, N, K, experts=-1), "experts must be from 0"),
    ],
)
def test_what_is_wrong_is_named_before_any_launch(emulator, call, message):
    with emulated() as gpu, pytest.raises(kgen.KgenError, match=message):
        call()
    assert not gpu.launched
