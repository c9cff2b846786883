"""rms_norm. The sweeps check its kernels at many K; these check what surrounds them."""

import pytest
import torch

import kgen
from kgen import prebuild
from kgen.formats import Format
from kgen.formats.registry import SCHEMES
from kgen.jit.program import HOPPER
from kgen.kernels.problem import Problem
from tests.emulator import emulated
from tests.layers import normal, random_weight, relative_error, same_activation

K = 200


def exact(x, gain, eps=1e-5):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], gain.double(), eps)


@pytest.mark.parametrize("on_kernels", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_it_adds_the_residual_and_rounds_once(request, on_kernels, dtype):
    device = request.getfixturevalue("device") if on_kernels else "cpu"
    x, residual = normal(2, 3, 2, K + 3, device=device, dtype=dtype).transpose(1, 2)
    gain, kept = 1 + normal(2 * K + 6, device=device, dtype=torch.float32)[::2] / 300, residual.clone()
    y, total = kgen.rms_norm(x, gain, 1e-5, residual=residual)
    assert torch.equal(total, x + residual) and torch.equal(residual, kept)
    assert torch.equal(y, kgen.rms_norm(total, gain, 1e-5)) and y.dtype == dtype
    wanted = exact(total, gain)
    assert relative_error(y, wanted) <= 1.01 * relative_error(wanted.to(dtype), wanted) + 2e-7


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantize_for_gives_what_quantize_activation_would(device, scheme):
    w, x, gain = random_weight(scheme, 8, K, device), normal(2, 3, K, device=device), normal(K, device=device)
    (floats, total), (made, same) = (
        kgen.rms_norm(x, gain, 1e-5, residual=x, quantize_for=each) for each in (None, w)
    )
    assert torch.equal(total, same)
    if w._weights.activations.quantized:
        assert same_activation(made, kgen.quantize_activation(floats, w))
    else:
        assert torch.equal(made, floats)


def test_a_static_scale_is_applied(device):
    codes = torch.ones(2, K, dtype=torch.int8)
    w = kgen.Weight.from_codes("w8a8", codes, torch.ones(2), input_scale=0.01).to(device)
    x, gain = normal(3, K, device=device), normal(K, device=device)
    made = kgen.rms_norm(x, gain, 0, quantize_for=w)
    assert same_activation(made, kgen.quantize_activation(kgen.rms_norm(x, gain, 0), w))
    assert (made.scales == 0.01).all()


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a4", "w4a16"])
def test_it_is_one_launch_that_prebuild_holds(emulator, scheme):
    w = random_weight(scheme, 8, K, "cpu")
    with emulated() as gpu:
        kgen.rms_norm(normal(3, K), normal(K), 1e-5, residual=normal(3, K), quantize_for=w)
    (launched,) = gpu.launched
    assert launched in prebuild.programs_of(Problem(Format(scheme), 8, K, HOPPER), max_m=1)


def test_a_bad_token_spoils_only_itself_and_no_tokens_need_no_kernel(device):
    x, gain = normal(3, K, device=device), normal(K, device=device)
    x[0], x[1, 5] = 0, torch.nan
    y = kgen.rms_norm(x, gain, 1e-6)
    assert not y[0].any() and y[1].isnan().all() and torch.equal(y[2], kgen.rms_norm(x[2], gain, 1e-6))
    made, total = kgen.rms_norm(
        x[:0], gain, 0, residual=x[:0], quantize_for=random_weight("fp8", 8, K, device)
    )
    assert made.values.shape == total.shape == (0, K)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
def test_it_compiles_once_for_every_m(scheme):
    w, gain = random_weight(scheme, 8, K, "cpu"), torch.nn.Parameter(normal(K))

    def block(x):
        y, total = kgen.rms_norm(kgen.rms_norm(x, gain, 1e-6), gain, 1e-5, residual=x, quantize_for=w)
        return kgen.linear(y, w), total

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        expected = [block(normal(m, K)) for m in (3, 11)]
    torch.testing.assert_close(compiled(normal(3, K)), expected[0], rtol=0, atol=0)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(normal(11, K)), expected[1], rtol=0, atol=0)
    with pytest.raises(kgen.KgenError, match="no gradient"):
        block(normal(2, K))[1].sum().backward()


X, GAIN = normal(2, K), normal(K)
W = random_weight("w4a16", 8, K, "cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kgen.rms_norm(X.int(), GAIN, 1e-5), "x must be torch.bfloat16"),
        (lambda: kgen.rms_norm(X[0, 0], GAIN, 1e-5), r"x must have shape \[..., K\]"),
        (lambda: kgen.rms_norm(X[:, :0], GAIN[:0], 1e-5), "K from 1 to"),
        (lambda: kgen.rms_norm(X, GAIN[1:], 1e-5), r"gain must have shape \[200\]"),
        (lambda: kgen.rms_norm(X, None, 1e-5), "gain must be a torch.Tensor"),
        (lambda: kgen.rms_norm(X, GAIN, -1e-5), "eps must be from 0"),
        (lambda: kgen.rms_norm(X, GAIN, float("nan")), "eps must be from 0"),
        (lambda: kgen.rms_norm(X, GAIN, None), "eps must be a number"),
        (lambda: kgen.rms_norm(X, GAIN, 1e-5, residual=X[:1]), r"residual must have shape \[2, 200\]"),
        (lambda: kgen.rms_norm(X, GAIN, 1e-5, residual=X.float()), "residual must be torch.bfloat16"),
        (lambda: kgen.rms_norm(X[:, :8], GAIN[:8], 1e-5, quantize_for=W), "quantize_for must have K = 8"),
        (
            lambda: kgen.rms_norm(X.float(), GAIN, 1e-5, quantize_for=W),
            "quantize_for must take torch.float32",
        ),
    ],
)
def test_what_is_wrong_is_named_before_any_launch(emulator, call, message):
    with emulated() as gpu, pytest.raises(kgen.KgenError, match=message):
        call()
    assert not gpu.launched
