"""Qwen3-MoE and Mixtral, from floats and from quantized files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import kgen
from kgen.commands.model_config import ModelConfig
from kgen.models.experts import Experts
from tests.layers import normal, relative_error
from tests.models.tiny import HERE, logits, transformers

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 96}
CONFIGS = {
    "qwen": lambda: transformers.Qwen3MoeConfig(
        **SIZES,
        num_hidden_layers=2,
        mlp_only_layers=[1],
        intermediate_size=192,
        moe_intermediate_size=128,
        num_experts=5,
        num_experts_per_tok=2,
    ),
    "mixtral": lambda: transformers.MixtralConfig(
        **SIZES, num_hidden_layers=1, intermediate_size=128, num_local_experts=3, num_experts_per_tok=2
    ),
}


def floats(kind="qwen"):
    torch.manual_seed(0)
    return (
        transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=torch.bfloat16).eval().to(HERE)
    )


def load(folder, **options):
    return kgen.from_pretrained(folder, device=HERE, progress=False, **options)


def test_the_block_gives_what_transformers_gives_on_the_same_weights(device):
    block = floats().model.layers[0].mlp.experts.to(device).requires_grad_(False)
    weights = [kgen.quantize(each * 8, "mxfp4") for each in (block.gate_up_proj, block.down_proj)]
    for parameter, w in zip((block.gate_up_proj, block.down_proj), weights):
        parameter.copy_(w.dequantize())
    x, shares = normal(6, 128, device=device), normal(6, 2, device=device)
    chosen = torch.tensor([[4, 0], [0, 1], [4, 1], [3, 4], [0, 4], [4, 3]], device=device)
    ours = Experts(*weights, block.act_fn)
    assert relative_error(ours(x, chosen, shares), block(x, chosen, shares)) < 0.015
    first_only = block(x, chosen[:, :1], shares[:, :1])
    chosen[:, 1] = 5  # another rank's
    assert relative_error(ours(x, chosen, shares), first_only) < 0.015


@pytest.mark.parametrize("kind", CONFIGS)
def test_quantizing_loading_and_saving_agree(tmp_path, kind):
    model = floats(kind)
    model.save_pretrained(tmp_path / "floats")
    before = logits(model)
    expected = logits(kgen.quantize_model(model, "w8a16", progress=False))
    assert isinstance(model.model.layers[0].mlp.experts, Experts) and relative_error(expected, before) < 0.05
    model.save_pretrained(tmp_path / "saved")
    for loaded in load(tmp_path / "floats", format="w8a16"), load(tmp_path / "saved"):
        assert isinstance(loaded.model.layers[0].mlp.experts, Experts)
        assert torch.equal(logits(loaded), expected)
    layers = [each for each in model.modules() if isinstance(each, kgen.Linear)]
    launched = {
        tuple((each._joined.whole if hasattr(each, "_joined") else each).weight.shape) for each in layers
    }
    assert launched <= set(ModelConfig.read(tmp_path / "floats").shapes())


@pytest.fixture
def fp8_files(tmp_path):
    """As Qwen's own FP8 files are: each expert's projections apart, and the router in floats."""
    floats().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        plain = kgen.quantize(tensors[name], "fp8")._plain()
        tensors[name], tensors[f"{name}_scale_inv"] = plain.codes, plain.scales
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path, tensors


def test_quantized_experts_keep_their_codes(fp8_files):
    folder, tensors = fp8_files
    block = load(folder).model.layers[0].mlp.experts

    def stored(expert, part):
        name = f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"
        return tensors[name].float() * tensors[f"{name}_scale_inv"]

    for expert in range(5):
        gate_up = torch.cat([stored(expert, "gate"), stored(expert, "up")])
        assert torch.equal(block.gate_up.weight.dequantize()[expert].cpu(), gate_up)
        assert torch.equal(block.down.weight.dequantize()[expert].cpu(), stored(expert, "down"))
    shapes = {packed.shape for packed in ModelConfig.read(folder).weights(tp=2)}
    assert {(5, 128, 128), (5, 128, 64)} <= shapes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"3.up_proj.weight": None, "3.up_proj.weight_scale_inv": None}, "must hold 3.up_proj"),
        ({"3.up_proj.weight_scale_inv": None}, "3.up_proj: tensors must hold 'weight_scale_inv'"),
        ({"5.up_proj.weight": torch.ones(1)}, "no place for 5.up_proj.weight"),
        ({"1.down_proj.bias": torch.ones(128)}, "1.down_proj has a bias"),
        ({"0.up_proj.weight": torch.ones(128, 128), "0.up_proj.weight_scale_inv": None}, "some of each"),
    ],
)
def test_a_block_that_disagrees_with_its_model_is_named(fp8_files, changes, message):
    folder, tensors = fp8_files
    tensors |= {f"model.layers.0.mlp.experts.{name}": value for name, value in changes.items()}
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")
    with pytest.raises(kgen.KgenError, match=f"layer model.layers.0.mlp.experts.*{message}"):
        load(folder)


def test_skipped_experts_load_as_floats(tmp_path):
    model = floats()
    model.save_pretrained(tmp_path)
    block = load(tmp_path, format="w4a16", skip="experts").model.layers[0].mlp.experts
    for name, expected in model.model.layers[0].mlp.experts.named_parameters():
        assert torch.equal(block.get_parameter(name), expected)
