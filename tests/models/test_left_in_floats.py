"""A model whose code uses a layer's weight runs, and whatever stays in floats is said."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kgen
from tests.emulator import emulated
from tests.layers import normal, relative_error
from tests.models.architectures import logits, median_error, tiny


def quantized(model, format="w8a16", **options):
    return kgen.quantize_model(copy.deepcopy(model), format, progress=False, **options)


class Reading(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.proj, self.other, self.use = nn.Linear(32, 32), nn.Linear(32, 32), use

    def forward(self, x):
        return self.other(self.use(x, self.proj.weight))


def multiplied(x, w):
    return F.linear(x, w)


@pytest.mark.parametrize(
    "use",
    [
        multiplied,
        lambda x, w: (w @ x.T).T,
        lambda x, w: x @ w.t(),
        lambda x, w: x @ torch.cat([w[16:], 2 * w[:16]]),
        lambda x, w: (x.float() @ w.to(torch.float32)).to(w.dtype),
        lambda x, w: x.to(w.device, w.dtype)[:, : w.size(1)],
    ],
)
def test_a_weight_serves_as_the_tensor_that_it_stands_for(use):
    model, x = Reading(use).bfloat16(), normal(3, 32)
    ours = quantized(model)
    assert isinstance(ours.proj.weight, kgen.Weight) and type(ours.other) is kgen.Linear
    assert relative_error(ours(x), model(x)) < 0.02


def test_such_a_weight_follows_its_layer():
    model, source = (quantized(Reading(multiplied).bfloat16()) for _ in range(2))
    x = normal(3, 32)
    before = model(x)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(x), before)
        twin.load_state_dict(source.state_dict(), assign=True)
        assert torch.equal(twin(x), source(x))
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(x), source(x)) and not torch.equal(model(x), before)
    assert relative_error(model.half()(x.half()), source(x)) < 0.02


@pytest.mark.parametrize(
    "write",
    [lambda w: w.mul_(2), lambda w: w.data, lambda w: torch.relu_(w), lambda w: w.copy_(normal(32, 32))],
)
def test_a_write_to_it_is_refused(write):
    with pytest.raises(kgen.KgenError, match="cannot be written.*skip="):
        write(quantized(Reading(multiplied)).proj.weight)


@torch.no_grad()
def test_torchs_own_encoder_layer_runs():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).bfloat16().eval(), normal(2, 3, 32)
    assert relative_error(quantized(model)(x), model(x)) < 0.02


def test_a_layer_that_the_model_rewrites_stays_in_floats(caplog):
    model = tiny("rwkv", rescale_every=1).bfloat16()
    ours = quantized(model)
    attention = ours.rwkv.blocks[1].attention
    assert type(attention.output) is nn.Linear and isinstance(attention.value, kgen.Linear)
    assert "rwkv.blocks.0.attention.output" in caplog.text
    assert median_error(logits(ours), logits(model)) < 0.03


class Clipping(nn.Module):
    """Gemma 3n's AltUp treats a layer as this does its first."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = [nn.Linear(32, 32) for _ in range(3)]

    def forward(self, x):
        if self.training and x.any():
            self.first.weight.data.clamp_(-1, 1)
        else:
            self.second.weight.data.clamp_(-1, 1)
        if x.any() or self.training:
            self.third.weight.data.clamp_(-1, 1)
        return self.third(self.second(self.first(x)))


def test_a_write_that_only_training_makes_leaves_no_layer_in_floats():
    model, x = Clipping().bfloat16().eval(), normal(3, 32)
    ours = quantized(model)
    assert [isinstance(each, kgen.Linear) for each in ours.children()] == [True, False, False]
    assert relative_error(ours(x), model(x)) < 0.02
    with pytest.raises(kgen.KgenError, match="cannot be written"):
        ours.train()(x)


def test_a_layer_that_the_format_cannot_take_costs_only_itself(caplog):
    model = nn.Sequential(nn.Linear(64, 43), nn.Linear(43, 8))
    ours = quantized(model, "w4a4", block_size=32)
    assert [type(each) for each in ours] == [kgen.Linear, nn.Linear] and "K = 43" in caplog.text
    with pytest.raises(kgen.KgenError, match="layer 0: block_size must divide K = 64"):
        quantized(model, "w4a4", block_size=128)


def test_a_model_that_stays_mostly_in_floats_says_so(caplog):
    quantized(tiny("mixtral"), skip="experts")
    assert not caplog.text
    quantized(tiny("jetmoe"))
    assert "stay in floats, most of them in JetMoeParallelExperts" in caplog.text


@pytest.mark.parametrize(("limit", "fused"), [(7.0, True), (0.5, False)])
@torch.no_grad()
def test_experts_with_biases_and_their_own_gate_run_on_the_kernels(emulator, limit, fused):
    model = tiny("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"]).bfloat16()
    block = model.model.layers[0].mlp.experts
    block.limit = limit
    inputs = 4 * normal(3, 128), torch.tensor([[3, 0], [0, 1], [2, 3]]), normal(3, 2)
    ours = quantized(model).model.layers[0].mlp.experts
    with emulated() as gpu:
        assert relative_error(ours(*inputs), block(*inputs)) < 0.03
    assert any("clamped_swiglu" in program.name for program in gpu.launched) == fused
    assert torch.equal(pickle.loads(pickle.dumps(ours))(*inputs), ours(*inputs))


@pytest.mark.parametrize("model_type", ["gpt_neo", "gpt_oss", "llama4_text"])
def test_such_models_compile_to_one_graph(model_type):
    torch.compiler.reset()
    model = quantized(tiny(model_type).bfloat16())
    expected = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert median_error(logits(model), expected) < 0.01
