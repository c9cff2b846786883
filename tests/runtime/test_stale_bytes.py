"""A kernel starts before the one ahead of it ends, and must still see all that it wrote.

PyTorch's kernels let a successor start only as they exit, so a missing wait would hardly show behind them.
The writer here is one of kgen's: it lets its successor start at once, and writes long afterwards.
"""

from dataclasses import replace

import pytest
import torch

import kgen
from kgen.compat import bitnet, deep_gemm, gptq, infinicore, orbitquant
from kgen.kernels import space
from kgen.kernels.mainloops import MmaSpec
from kgen.kernels.steps import Input
from kgen.runtime.call import Plan, loaded
from tests.layers import assert_matches_reference, integers, normal, random_weight

pytestmark = pytest.mark.gpu
GPU, M, N, K, SLOW_K = "cuda", 8, 128, 256, 65536


def spec_on(problem, mainloop, m=M, fused=False):
    for spec in space.candidates(problem, m):
        if (spec.mainloop, spec.fused) == (mainloop, fused):
            return spec
    pytest.skip(f"{problem.arch} has no {mainloop}")


def kernel_on(scheme, mainloop, fused=False):
    problem = kgen.get_kernel(scheme, 1, N, K).spec.problem
    return kgen.get_kernel(scheme, M, N, K, spec=spec_on(problem, mainloop, 4 if fused else M, fused))


def slow_writer(target):
    """A call that fills `target` with bytes that are ordinary numbers in every type: zero plus a bias."""
    out = target.view(-1).view(torch.bfloat16).view(-1, 16)
    w = kgen.quantize(torch.ones(16, SLOW_K, device=GPU), "w8a8")
    zeros = torch.zeros(len(out), SLOW_K, dtype=torch.int8, device=GPU)
    x = kgen.Activation(zeros, torch.ones(len(out), device=GPU), "w8a8", torch.bfloat16)
    bias = integers(0x38, 0x40, 32, device=GPU).view(torch.bfloat16)
    problem = replace(kgen.get_kernel("w8a8", 1, N, K).spec.problem, n=16, k=SLOW_K)
    one_warp = MmaSpec(problem, tokens=32, row_tiles=1, warps_n=1, warps_k=1, depth=1)
    kernel = kgen.get_kernel("w8a8", 32, 16, SLOW_K, spec=one_warp)
    return lambda: kernel(x, w, bias, out=out)


def assert_sees_new_bytes(call, target):
    write, saved, old = slow_writer(target), target.clone(), call()
    write()
    torch.cuda.synchronize()
    new = call()
    assert not torch.equal(old, new)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write()
        replayed = call()
    for _ in range(3):
        target.copy_(saved)
        write()
        assert torch.equal(call(), new), "in a stream"
        target.copy_(saved)
        graph.replay()
        assert torch.equal(replayed, new), "in a graph"
    target.copy_(saved)


MAINLOOPS = [
    *((scheme, "mma") for scheme in ("w4a4", "w8a8", "w4a16", "fp8")),
    ("w4a4", "wgmma_rs"),
    ("w4a16", "wgmma_rs"),
    ("w8a8", "wgmma_ss"),
    ("fp8", "wgmma_ss"),
]


@pytest.mark.parametrize(
    ("scheme", "mainloop", "fused"),
    [*((*pair, False) for pair in MAINLOOPS), ("w4a4", "mma", True), ("w8a8", "mma", True)],
)
def test_a_call_sees_an_input_that_was_just_overwritten(scheme, mainloop, fused):
    kernel, w = kernel_on(scheme, mainloop, fused), random_weight(scheme, N, K, GPU)
    x, bias = normal(M, K, device=GPU), normal(N, device=GPU)
    assert_sees_new_bytes(lambda: kernel(x, w, bias), x)
    if scheme != "w4a16":  # with no quantizer in between, the GEMM itself must wait
        made = kgen.quantize_activation(x, w)
        x = kgen.Activation(made.values.contiguous(), made.scales.contiguous(), scheme, x.dtype)
        for target in x.values, x.scales:
            assert_sees_new_bytes(lambda: kernel(x, w, bias), target)
    assert_sees_new_bytes(lambda: kernel(x, w, bias), bias)


def scales(*shape):
    return normal(*shape, device=GPU, dtype=torch.float32).abs() + 0.5


def orbitquant_call():
    x, w = integers(0, 256, M, K // 2, device=GPU), integers(0, 256, N * K // 2, device=GPU)
    token_norms, row_norms, codebooks = scales(M), scales(N), integers(-127, 128, 2, 16, device=GPU)
    arguments = x, w, token_norms, row_norms, *codebooks
    keywords = {"activation_scale": 0.01, "weight_scale": 0.01, "out_features": N, "in_features": K}
    return lambda: orbitquant.matmul_packed_w4a4_int8(*arguments, **keywords), [w, row_norms, codebooks]


def bitnet_call():
    x, w = integers(-128, 128, M, K, device=GPU), integers(-128, 128, N, K // 4, device=GPU)
    s, ws = scales(M), scales(8)
    return lambda: bitnet.bitnet_int8xint2_linear(x, w, s, ws), [w, ws]


def infinicore_call():
    x, w = integers(-128, 128, M, K, device=GPU), integers(-128, 128, N, K, device=GPU)
    x_scales, w_scales = scales(M), scales(N)
    return lambda: infinicore.scaled_mm(x, w.T, x_scales, w_scales, torch.bfloat16), [w, w_scales]


def deep_gemm_call():
    x, w = (normal(rows, K, device=GPU).to(torch.float8_e4m3fn) for rows in (M, 4 * N))
    x_scales, w_scales = scales(M, K // 128), scales(4 * N // 128, K // 128)

    def call():
        d = torch.empty(M, 4 * N, dtype=torch.bfloat16, device=GPU)
        deep_gemm.fp8_gemm_nt((x, x_scales), (w, w_scales), d)
        return d

    return call, [w, w_scales]


def gptq_call():
    x, mul = normal(M, K, device=GPU, dtype=torch.float16), torch.zeros(M, N, device=GPU)
    w = integers(0, 256, K // 8, 4 * N, device=GPU).view(torch.int32)
    zeros, w_scales = integers(0, 256, K // 128, N // 2, device=GPU).view(torch.int32), scales(K // 128, N)

    def call():
        gptq.vecquant4matmul_faster(x, w, mul, w_scales, zeros, 128, K // 2)
        y = mul.clone()
        mul.zero_()
        return y

    return call, [w, w_scales, zeros]


@pytest.mark.parametrize(
    ("drop_in", "mainloop"),
    [
        *(
            (each, "mma")
            for each in (orbitquant_call, bitnet_call, infinicore_call, deep_gemm_call, gptq_call)
        ),
        (orbitquant_call, "wgmma_rs"),
        (infinicore_call, "wgmma_ss"),
        (deep_gemm_call, "wgmma_ss"),
    ],
)
def test_a_drop_in_sees_a_weight_that_was_just_overwritten(drop_in, mainloop, monkeypatch):
    chosen = {}

    def multiply(plan, w, x, scales, bias=None, out=None):
        if plan not in chosen:
            floats = not plan.problem.activations.quantized
            chosen[plan] = loaded(plan.gpu, spec_on(plan.problem, mainloop), Input(floats))
        return chosen[plan].for_shape(x.shape, x.dtype)(w, x, scales, bias, out)

    monkeypatch.setattr(Plan, "multiply", multiply)
    call, weights = drop_in()
    for target in weights:
        assert_sees_new_bytes(call, target)
    assert chosen


@pytest.mark.parametrize(("scheme", "mainloop"), MAINLOOPS)
def test_copy_takes_effect_between_two_calls_in_a_stream(scheme, mainloop):
    kernel, x = kernel_on(scheme, mainloop), normal(M, K, device=GPU)
    w, old = (random_weight(scheme, N, K, GPU) for _ in range(2))
    new = kgen.quantize(normal(N, K, device=GPU, seed=1), scheme)
    delay = slow_writer(normal(16, device=GPU))
    kernel(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        before = kernel(x, w)
        w.copy_(new)
        after = kernel(x, w)
    torch.cuda.synchronize()
    assert torch.equal(before, kernel(x, old)) and torch.equal(after, kernel(x, new))
    assert_matches_reference(after, x, new)


WAYS_TO_MAKE = {
    "to": lambda w: w.to("cpu").to(GPU),
    "quantize": lambda w: kgen.quantize(w.dequantize(), w.format),
    "from_state_dict": lambda w: kgen.Weight.from_state_dict(w.state_dict()),
    "cat and shard": lambda w: kgen.Weight.cat([w, w]).shard(0, N, 2 * N),
}


@pytest.mark.parametrize("make", WAYS_TO_MAKE.values(), ids=WAYS_TO_MAKE)
def test_a_new_weight_waits_for_its_own_stream_and_no_other(make):
    w, x = kgen.quantize(normal(N, K, device=GPU), "w8a8"), normal(M, K, device=GPU)
    expected, busy, reader = kgen.linear(x, make(w)), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(reader):
        kgen.linear(x, w)  # so that this stream has memory of its own
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(4_000_000_000)
    torch.cuda._sleep(100_000_000)
    made = make(w)
    assert torch.cuda.current_stream().query() and not busy.query()
    with torch.cuda.stream(reader):
        assert torch.equal(kgen.linear(x, made), expected)
    torch.cuda.synchronize()


def test_adopted_storage_waits_for_a_write_on_any_stream():
    w, x = random_weight("w8a8", N, K, GPU), normal(M, K, device=GPU)
    expected, own = kgen.linear(x, w), {name: torch.zeros_like(t) for name, t in w.tensors.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        for name, tensor in w.tensors.items():
            own[name].copy_(tensor)
    assert torch.equal(kgen.linear(x, w.with_tensors(own)), expected)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "w4a4"])
def test_a_norm_sees_inputs_that_were_just_overwritten(scheme):
    w, gain = random_weight(scheme, N, K, GPU), normal(K, device=GPU)
    x, residual = (normal(M, K, device=GPU, seed=seed) for seed in (1, 2))

    def call():
        y, _ = kgen.rms_norm(x, gain, 1e-5, residual=residual, quantize_for=w)
        return kgen.gated_linear(y, w)

    for target in x, residual, gain:
        assert_sees_new_bytes(call, target)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_an_expert_layer_sees_inputs_that_were_just_overwritten(scheme, tokens):
    stacks = [kgen.quantize(normal(8, n, k, device=GPU), scheme) for n, k in ((2 * N, K), (K, N))]
    x, weights = normal(tokens, K, device=GPU), scales(tokens, 8)
    experts = integers(0, 8, tokens, 8, device=GPU).int()  # the writer's bytes name none
    for target in x, weights, experts:
        assert_sees_new_bytes(lambda: kgen.moe(x, *stacks, experts, weights), target)
