"""kgen under torch.compile."""

import copy
import gc
import weakref
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import kgen
from kgen.runtime.call import Call
from tests.layers import normal, random_weight

N, K = 40, 256
HERE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


@pytest.fixture
def kernels_run(monkeypatch):
    """Gives a call's result, and the GEMMs that it ran."""
    specs, for_shape = [], Call.for_shape

    def noting(steps, *shape):
        run = for_shape(steps, *shape)
        return lambda *arguments: specs.append(steps._spec) or run(*arguments)

    def watched(call):
        specs.clear()
        return call(), specs.copy()

    monkeypatch.setattr(Call, "for_shape", noting)
    return watched


@pytest.mark.parametrize("as_module", [False, True], ids=["function", "module"])
def test_one_graph_serves_every_m_with_the_kernel_that_eager_picks(device, as_module, kernels_run):
    w, bias = random_weight("w4a16", N, K, device), normal(N, device=device)
    eager = kgen.Linear(w, bias) if as_module else lambda x: kgen.linear(x, w, bias)
    fast, counter = compiled(eager, dynamic=True)
    chosen = set()
    for m in (2048 if device == "cuda" else 300, 7, 129, 1):
        x = normal(m, K, device=device)
        assert counter.frame_count <= 1  # PyTorch itself specializes a size of 1, which comes last
        y, specs = kernels_run(lambda x=x: fast(x))
        expected, expected_specs = kernels_run(lambda x=x: eager(x))
        assert torch.equal(y, expected) and specs == expected_specs
        chosen.update(specs)
    assert len(chosen) > 1


@pytest.mark.parametrize("scheme", ["w4a4", "w8a8", "fp8"])
def test_quantized_activations_and_out_trace(scheme):
    w, x = random_weight(scheme, N, K, HERE), normal(2, 5, K, device=HERE)

    def twice(x, out):
        tokens = kgen.quantize_activation(x, w)
        kgen.linear(tokens, w, out=out)
        return kgen.linear(tokens, w, out_dtype=torch.float32)

    outs = [x.new_zeros(2, 5, N) for _ in range(2)]
    assert torch.equal(compiled(twice, dynamic=True)[0](x, outs[0]), twice(x, outs[1]))
    assert torch.equal(*outs)


def test_like_layers_share_a_graph_but_not_their_weights():
    fast, counter = compiled(lambda x, w: kgen.linear(x, w))
    x, weights = normal(3, K), [kgen.quantize(normal(N, K, seed=seed), "w4a16") for seed in range(3)]
    weights.append(weights[0].with_tensors(weights[0].tensors))
    with patch.object(kgen.Weight, "_adopting") as slow_path:
        while weights:
            w = weights.pop(0)
            assert torch.equal(fast(x, w), kgen.linear(x, w))
    assert counter.frame_count == 1 and not slow_path.called


def test_the_operator_keeps_no_weight_alive():
    w = random_weight("w4a16", N, K, "cpu")
    kgen.linear(normal(3, K).requires_grad_(), w)
    alive = weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("scheme", ["w4a4", "w4a16", "fp8"])
def test_opcheck(scheme):
    w, x = random_weight(scheme, N, K, HERE), normal(2, 3, K, device=HERE)
    weight = w._operands.storage, w._operands.description
    arguments = x, None, x.dtype, *weight, normal(N, device=HERE), torch.float32
    assert set(torch.library.opcheck(torch.ops.kgen.linear.default, arguments).values()) == {"SUCCESS"}
    if scheme == "w4a4":
        results = torch.library.opcheck(torch.ops.kgen.quantize_activation.default, (x, *weight))
        assert set(results.values()) == {"SUCCESS"}


def test_only_backward_fails_in_a_compiled_graph():
    module, x = kgen.Linear(random_weight("w4a16", N, K, "cpu")), normal(3, K).requires_grad_()
    y = compiled(module)[0](x)
    assert torch.equal(y, module(x))
    with pytest.raises(kgen.KgenError, match="no gradient"):
        y.sum().backward()


def test_a_wrong_width_is_refused_when_the_graph_runs():
    with pytest.raises(kgen.KgenError, match="x must have shape"):
        compiled(kgen.Linear(random_weight("w4a16", N, K, "cpu")))[0](normal(3, K + 1))


@pytest.mark.gpu
def test_reduce_overhead_replays_graphs_that_read_the_weights_in_place():
    w = random_weight("w4a16", K, K, "cuda")
    module = kgen.Linear(copy.deepcopy(w), normal(K, device="cuda"))

    def eager(x):
        return kgen.linear(module(x), w)

    counters.clear()
    fast = torch.compile(eager, mode="reduce-overhead", fullgraph=True, dynamic=True)
    with torch.no_grad():
        for m in (300, 7):
            for seed in range(4):  # warm-up, recording, and then replays
                x = normal(m, K, device="cuda", seed=seed)
                assert torch.equal(fast(x), eager(x))
        w.copy_(kgen.quantize(normal(K, K, device="cuda"), "w4a16"))
        assert torch.equal(fast(x), eager(x))
    assert not counters["inductor"]["cudagraph_skips"] and counters["stats"]["unique_graphs"] == 1
