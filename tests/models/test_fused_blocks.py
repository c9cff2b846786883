"""A model's gates, norms and experts run on the fused calls, wherever those compute the same."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import kgen
from kgen.models.extension import Extension
from kgen.models.gates import activation_of
from tests.emulator import emulated
from tests.layers import normal, relative_error
from tests.models.tiny import llama, logits, transformers

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 96}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}


def model_of(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **HEADS, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, std=0.5 if "norm" in name else 0.08)
    return model


@pytest.mark.parametrize(
    ("model_type", "settings", "gate"),
    [
        ("llama", {"mlp_bias": True}, "_silu_"),
        ("gemma2", {}, "_gelu_tanh_"),
        ("phi3", {}, "_silu_"),
        ("mixtral", {"num_local_experts": 4}, "kgen_combine"),
    ],
)
def test_a_model_launches_the_fused_kernels_and_gives_the_same_logits(emulator, model_type, settings, gate):
    models = [
        kgen.quantize_model(model_of(model_type, **settings), "w8a16", fuse=fuse, progress=False)
        for fuse in (0, 1)
    ]
    expected = logits(models[0])
    with emulated() as gpu:
        assert relative_error(logits(models[1]), expected) < 0.02
    names = [program.name for program in gpu.launched]
    norms = sum(type(module).__name__.endswith("RMSNorm") for module in models[1].modules())
    assert sum(gate in name for name in names) == 1 and names.count("kgen_norm_bf16_128") == norms > 2
    assert models[0].state_dict().keys() == models[1].state_dict().keys()


def test_a_hook_or_a_replacement_on_a_child_is_honoured():
    mlp, x = kgen.quantize_model(llama("cpu"), "w8a16", progress=False).model.layers[0].mlp, normal(3, 128)
    fused = mlp(x)
    hook = mlp.up_proj.register_forward_hook(lambda module, inputs, y: -y)
    assert relative_error(mlp(x), -fused) < 0.01
    hook.remove()
    assert torch.equal(mlp(x), fused)
    mlp.act_fn = torch.nn.ReLU()
    assert torch.equal(mlp(x), mlp.down_proj(mlp.gate_proj(x).relu() * mlp.up_proj(x)))


def test_copies_stay_fused_and_own_their_weights():
    model = kgen.quantize_model(llama("cpu"), "w8a8", progress=False)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        mlp = twin.model.layers[0].mlp
        assert isinstance(mlp, Extension) and mlp._gating.whole is mlp.gate_proj._joined.whole
        assert torch.equal(logits(twin), logits(model))


class Mlp(torch.nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (torch.nn.Linear(32, 32) for _ in range(3))
        self.act_fn, self.gate = torch.nn.SiLU(), gate

    def forward(self, x):
        return self.down_proj(self.gate(self, self.gate_proj(x), self.up_proj(x)))


@pytest.mark.parametrize(
    ("gate", "fused"),
    [
        (lambda mlp, gate, up: up * mlp.act_fn(gate), True),
        (lambda mlp, gate, up: gate * mlp.act_fn(up), False),
        (lambda mlp, gate, up: mlp.act_fn(gate) * gate, False),
        (lambda mlp, gate, up: mlp.act_fn(gate.clamp(max=10)) * up, False),
        (lambda mlp, gate, up: mlp.act_fn(gate) * up * 2, False),
        (lambda mlp, gate, up: mlp.act_fn(gate) * (gate if mlp.training else up), False),
    ],
)
def test_only_the_usual_gate_is_fused(gate, fused):
    assert isinstance(kgen.quantize_model(Mlp(gate), "w8a8", progress=False), Extension) == fused


def test_an_activation_is_known_by_its_values():
    known = transformers.activations.ACT2FN
    names = "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_10", "quick_gelu", "relu", "prelu"
    assert [activation_of(known[name]) for name in names] == ["silu", "gelu", *["gelu_tanh"] * 2, *[None] * 4]


class OddRMSNorm(torch.nn.Module):
    def __init__(self, normalize):
        super().__init__()
        self.weight, self.eps, self.normalize = torch.nn.Parameter(torch.ones(32)), 1e-6, normalize

    def forward(self, x):
        return self.normalize(x, self.weight)


@pytest.mark.parametrize(
    ("normalize", "fused"),
    [
        (lambda x, weight: F.rms_norm(x, [32], weight, 1e-6), True),
        (lambda x, weight: F.rms_norm(x, [32], weight, 1e-5), False),
        (lambda x, weight: F.layer_norm(x, [32], weight, eps=1e-6), False),
        (lambda x, weight: F.rms_norm(x, [32], weight, 1e-6).float(), False),
        (lambda x, weight: F.rms_norm(x.clamp(-500, 500), [32], weight, 1e-6), False),
    ],
)
def test_only_a_true_rms_norm_is_fused(normalize, fused):
    model = torch.nn.Sequential(OddRMSNorm(normalize), torch.nn.Linear(32, 8))
    assert isinstance(kgen.quantize_model(model, "w8a8", progress=False)[0], Extension) == fused


def test_a_norm_that_is_being_trained_keeps_its_gradient(device):
    norm = kgen.quantize_model(llama(device), "w8a8", progress=False).model.norm
    norm(normal(2, 128, device=device)).sum().backward()
    assert norm.weight.grad.any()
