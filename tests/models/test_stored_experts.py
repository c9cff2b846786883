"""Whole folders from ModelOpt, gpt-oss, SGLang and FBGEMM, whose experts each lie in a way of their own."""

import json
import re

import pytest
import torch

import kgen
from kgen.commands.model_config import ModelConfig
from tests.integrations.written import gpt_oss, modelopt_nvfp4, w4afp8
from tests.mock_driver import mocked
from tests.models.test_other_writers import FP8, Folder, fp8, fp8_blocks, fp8_static
from tests.models.tiny import load


def made_up(writer):
    return lambda w: writer("experts.0", *w.shape, int(w[0, 0] * 1e4) % 1000)


def pack_stacks(folder, packer, named):
    """For a model that holds each expert transposed. `named` gives a tensor's suffix and how it lies."""
    for name in [name for name, t in folder.floats.items() if ".experts." in name and t.dim() == 3]:
        tensors, floats = zip(*(packer(each.T.contiguous()) for each in folder.stored.pop(name)))
        folder.floats[name] = torch.stack(floats).mT
        for leaf in tensors[0]:
            suffix, stack = named(leaf, torch.stack([each[leaf] for each in tensors]))
            folder.stored[name + suffix] = stack
    return folder


def assert_prebuild_lists(model, path, arch=None):
    layers = [each for each in model.modules() if isinstance(each, kgen.Linear)]
    made = {(p.weight.format, p.weight.shape) for each in layers for p in each._products([torch.bfloat16])}
    listed = [each.weight for each in ModelConfig.read(path).layers([], 1, arch=arch) if each.usual]
    assert made and {(w.format, w.shape) for w in listed} == made


def test_gpt_oss(tmp_path):
    folder = pack_stacks(Folder(tmp_path, "gpt_oss"), made_up(gpt_oss), lambda leaf, t: (f"_{leaf}", t))
    model = folder.check({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    block, name = model.model.layers[1].mlp.experts, "model.layers.1.mlp.experts.gate_up_proj"
    for got, given in [(block.gate_up.weight.dequantize().mT, name), (block.gate_up.bias, f"{name}_bias")]:
        parted = torch.cat([folder.floats[given][..., ::2], folder.floats[given][..., 1::2]], -1)
        assert torch.equal(got, parted.to(got.dtype))
    assert block._activation() == "clamped_swiglu"
    assert_prebuild_lists(model, tmp_path)
    del folder.stored[f"{name}_bias"]
    with pytest.raises(kgen.KgenError, match="gate_up_proj.bias must be"):
        folder.load({"quant_method": "mxfp4"})


@pytest.mark.parametrize("beside", [False, True])
def test_modelopts_mixed_layers_in_either_file(beside, tmp_path):
    folder = Folder(tmp_path, "qwen3_moe").pack(r"experts.*_proj", made_up(modelopt_nvfp4))
    folder.pack("o_proj", fp8_static).stored["model.layers.0.self_attn.k_proj.k_bias"] = torch.zeros(1)
    parts = {
        "mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
        "self_attn.o_proj": {"quant_algo": "FP8"},
    }
    layers = {f"model.layers.{layer}.{part}": own for layer in range(2) for part, own in parts.items()}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    if beside:
        inner = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": inner}))
    model = folder.check(settings if beside else settings | {"quantized_layers": layers}, 0.15)
    assert_prebuild_lists(model, tmp_path)


def test_modelopts_file_may_leave_every_weight_in_floats(tmp_path):
    Folder(tmp_path, "llama")
    cache_only = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(cache_only))
    assert isinstance(load(tmp_path, format="w8a16").model.layers[0].mlp.down_proj, kgen.Linear)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with pytest.raises(kgen.KgenError, match="hf_quant_config.json must hold ModelOpt's settings"):
        load(tmp_path, format="w8a16")


@pytest.mark.parametrize(("model_type", "algo"), [("gpt_oss", "NVFP4"), ("llama4_text", "FP8")])
def test_modelopts_stacks_are_transposed_and_share_their_scalars(model_type, algo, tmp_path):
    def named(leaf, t):
        return "" if leaf == "weight" else f"_{leaf}", t.mT if t.dim() == 3 else t[0]

    def fp8_of_one_scale(w):
        codes, scale = (256 * w).to(torch.float8_e4m3fn), torch.tensor(1 / 256)
        return {"weight": codes, "weight_scale": scale, "input_scale": 8 * scale}, codes.float() * scale

    packer = fp8_of_one_scale if algo == "FP8" else lambda w: modelopt_nvfp4("", *w.shape, 0)
    pack_stacks(Folder(tmp_path, model_type), packer, named).check({"quant_algo": algo}, 0.15)


def test_fbgemms_stacks(tmp_path):
    def named(leaf, t):  # only the gate's scales are transposed with their codes
        return leaf.removeprefix("weight"), t.mT if leaf == "weight" or t.shape[1] == 256 else t

    folder = pack_stacks(Folder(tmp_path, "llama4_text"), lambda w: fp8(w, (len(w), 1)), named)
    folder.check({"quant_method": "fbgemm_fp8"}, 0.15)


def test_w4afp8_names_its_input_scales_as_deepseek_does(tmp_path):
    folder = Folder(tmp_path, "qwen3_moe").pack("experts.*_proj", made_up(w4afp8))
    folder.pack("attn.*_proj", fp8_blocks)
    for name in [name for name in folder.stored if name.endswith("input_scale")]:
        theirs = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
        folder.stored[theirs] = folder.stored.pop(name)
    model = folder.check({"quant_method": "w4afp8"}, 0.15)
    scales = [t for name, t in folder.stored.items() if re.search(r"layers\.0.*w[13]\.input_scale", name)]
    assert model.model.layers[0].mlp.experts.gate_up.weight.state_dict()["input_scale"] == max(scales)
    assert_prebuild_lists(model, tmp_path)


def test_prebuild_lists_the_exact_path_that_one_experts_scales_may_need(tmp_path):
    def int4(w):
        scales = w.view(len(w), -1, 64).abs().amax(-1).div(7).half()
        codes = (w / (wide := scales.repeat_interleave(64, 1))).round()
        return {"weight": codes.char(), "weight_scale": scales}, codes * wide

    folder = Folder(tmp_path, "qwen3_moe")
    folder.stored["model.layers.1.mlp.experts.2.up_proj.weight"][5, :64] /= 256
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64}}
    group["input_activations"] = {"num_bits": 8, "strategy": "token", "dynamic": True}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    folder.config["dtype"] = "bfloat16"
    model = folder.pack("_proj", int4).check(settings | {"config_groups": {"all": group}})
    stacks = [layer.mlp.experts.gate_up.weight for layer in model.model.layers]
    assert [w.format.scale_bits for w in stacks] == [16, 32]
    listed = {(w.format, w.shape) for w in ModelConfig.read(tmp_path).weights()}
    assert listed.issuperset((w.format, w.shape) for w in stacks)


def test_prebuild_refuses_fp4_experts_beside_fp8_layers_as_loading_does(fixtures):
    with pytest.raises(kgen.KgenError, match="expert_dtype = 'fp4' is not supported"):
        ModelConfig.read(fixtures / "configs/deepseek-ai--DeepSeek-V4-Flash.json").weights()


def test_an_interleaved_gate_cannot_have_scale_blocks(tmp_path):
    folder = pack_stacks(Folder(tmp_path, "gpt_oss"), fp8_blocks, lambda leaf, t: (leaf[6:], t.mT))
    with pytest.raises(kgen.KgenError, match="cannot share blocks of scales"):
        folder.load(FP8)


def test_fp8_files_and_saves_load_as_fp8a16_where_the_card_has_no_fp8(tmp_path):
    folder = Folder(tmp_path, "qwen3_moe").pack("_proj", fp8_blocks)
    (usual := folder.load(FP8)).save_pretrained(tmp_path / "saved")
    with mocked(capabilities=[(8, 6)]):
        models = [load(path, device="cpu") for path in (tmp_path, tmp_path / "saved")]
    for model in models:
        got, expected = (each.model.layers[0].mlp.experts.down.weight for each in (model, usual))
        assert got.format == kgen.Format("fp8a16") and torch.equal(got.dequantize(), expected.dequantize())
        assert_prebuild_lists(model, tmp_path, "sm_86")
