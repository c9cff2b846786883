"""kgen.Linear as a torch.nn.Module."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load, save

import kgen
from tests.layers import normal

N, K = 40, 256
FAMILIES = ["w4a4", "w2a8", "w4a16", "fp8"]


def layer(scheme="w4a16", device="cpu", seed=0, n=N):
    w = kgen.quantize(normal(n, K, device=device, seed=seed), scheme)
    return kgen.Linear(w, normal(n, device=device, seed=seed + 1))


def addresses(module):
    return [tensor.data_ptr() for tensor in (*module.weight.tensors.values(), module.bias)]


def test_it_is_linear_with_its_weight_and_bias(device):
    module, x = layer(device=device), normal(2, 3, K, device=device)
    assert torch.equal(module(x), kgen.linear(x, module.weight, module.bias))
    assert (module.in_features, module.out_features) == (K, N) and "w4a16" in repr(module)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_copies_are_equal_and_apart(scheme):
    module, x = layer(scheme), normal(3, K)
    for other in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(other(x), module(x))
        assert not set(addresses(other)) & set(addresses(module))


@pytest.mark.parametrize("scheme", FAMILIES)
def test_state_goes_through_safetensors_and_loads_in_place(scheme):
    source, target, x = layer(scheme), layer(scheme, seed=5), normal(3, K)
    before = addresses(target)
    target.load_state_dict(load(save(source.state_dict())))
    assert torch.equal(target(x), source(x)) and addresses(target) == before


def test_a_state_that_does_not_fit_is_refused():
    model, state = torch.nn.Sequential(layer()), torch.nn.Sequential(layer("w8a8")).state_dict()
    with pytest.raises(kgen.KgenError, match=r"0\.weight: .*w4a16.*w8a8"):
        model.load_state_dict(state)
    result = model.load_state_dict({"0.weight": normal(N, K), "0.bias": normal(N)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["0.weight.header"], ["0.weight"])
    model.load_state_dict(state, assign=True)
    assert model[0].weight.format.scheme == "w8a8"


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("shape", [(N + 8, K), (N, 2 * K)])
def test_another_shape_is_refused_and_changes_nothing(shape, assign):
    module, x = layer(), normal(3, K)
    other = kgen.Linear(kgen.quantize(normal(*shape), "w4a16"), normal(shape[0], seed=7))
    with pytest.raises(kgen.KgenError, match=rf"weight: it must have shape \[{N}, {K}\]"):
        module.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(module(x), layer()(x))


def test_a_change_of_dtype_leaves_the_weight_alone():
    module = layer()
    w = module.weight
    assert module.half().bias.dtype == torch.float16 and module.to("cpu", torch.float32).weight is w
    with pytest.raises(kgen.KgenError, match="meta"):
        module.to("meta")


def test_a_layer_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        module = layer()
        inside = module(normal(3, K))
    assert torch.equal(module(normal(3, K)), inside)
    module.load_state_dict(layer(seed=5).state_dict())
    assert torch.equal(module(normal(3, K)), layer(seed=5)(normal(3, K)))


def test_autocast_casts_the_input(device):
    module, x = layer(device=device), normal(3, K, device=device, dtype=torch.float32)
    with pytest.raises(kgen.KgenError, match="float32"):
        module(x)
    with torch.autocast(device, torch.float16):
        y = module(x)
    assert y.dtype == torch.float16 and torch.equal(y, module(x.half()))


@pytest.mark.parametrize("wanted", ["x", "bias"])
def test_forward_works_with_gradients_on_and_backward_says_why_not(device, wanted):
    module, x = layer(device=device), normal(3, K, device=device)
    expected = module(x)
    (x if wanted == "x" else module.bias).requires_grad_()
    y = module(x)
    assert torch.equal(y, expected)
    with pytest.raises(kgen.KgenError, match="no gradient"):
        y.sum().backward()


def test_plain_calls_bypass_the_dispatcher():
    module, x = layer(), normal(3, K)
    with patch("kgen.ops.tracing.linear") as operator:
        module(x)
        with torch.no_grad():
            module(x.requires_grad_())
    operator.assert_not_called()


def test_bad_arguments_are_named():
    with pytest.raises(kgen.KgenError, match="w must be a kgen.Weight"):
        kgen.Linear(normal(N, K))
    with pytest.raises(kgen.KgenError, match="bias must have shape"):
        kgen.Linear(layer().weight, normal(N + 1))


@pytest.mark.gpu
def test_a_graph_sees_what_is_loaded_after_its_capture():
    module, other, x = layer().cuda(), layer(seed=5), normal(3, K, device="cuda")
    module(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(x)
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other.to("cuda")(x))
    assert module.cpu().weight.device.type == "cpu"
