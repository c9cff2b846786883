"""The layer fixtures, each written by its format's own tools."""

import copy
import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open
from safetensors.torch import load_file

_READABLE = """
awq_w4_g128 awq_w4_g64_bias bitnet_autobitlinear bitnet_bitlinear bitnet_gpu_int2 bitnet_gpu_int2_w13
ct_fp8_block ct_fp8_channel ct_fp8_tensor_static ct_w3a16_dense ct_w3a16_padded ct_w4a16_actorder_group
ct_w4a16_actorder_weight ct_w4a16_channel_sym ct_w4a16_g128_asym ct_w4a16_g128_sym ct_w8a16
ct_w8a8_int_channel fp8_block128 fp8_block128_ragged_n gptq_v2_w2_g128_asym gptq_v2_w3_g128_asym
gptq_v2_w4_g128_asym gptq_w2_g128_asym gptq_w2_g128_sym gptq_w3_g128_asym gptq_w3_g128_sym
gptq_w3_g128_zero0_gptqmodel gptq_w3_g32_descact gptq_w4_channel_asym gptq_w4_g128_asym gptq_w4_g128_descact
gptq_w4_g128_ragged_k gptq_w4_g128_sym gptq_w4_g128_zero0_autogptq gptq_w4_g128_zero0_gptqmodel
gptq_w4_g32_asym_bias gptq_w8_channel_sym gptq_w8_g128_asym gptq_w8_g128_sym orbitquant_w4a4
bnb_fp4 bnb_nf4 bnb_nf4_double ct_mxfp4 ct_mxfp4a16 ct_nvfp4 ct_nvfp4a16
"""
NAMES = _READABLE.split()
_SAMPLES = Path(__file__).with_name("samples")
SAMPLES = sorted(path.stem for path in _SAMPLES.glob("*.safetensors"))


def sample(name, device="cpu"):
    """One of those that samples/make.py wrote, which need no KGEN_FIXTURES."""
    with safe_open(path := _SAMPLES / f"{name}.safetensors", "pt") as file:
        config, tensors = json.loads(file.metadata()["settings"]), load_file(path)
    weight, tensors = tensors.pop("expected"), {key: tensor.to(device) for key, tensor in tensors.items()}
    return SimpleNamespace(
        name="model.layers.0.self_attn.k_proj", tensors=tensors, config=config, weight=weight
    )


def opened(fixtures, name, device="cpu"):
    if name in SAMPLES:
        return sample(name, device)
    folder = fixtures / "checkpoints" / name
    tensors = load_file(folder / "model.safetensors")
    return SimpleNamespace(
        name="model.layers.3.mlp.up_proj",
        tensors={key.removeprefix("layer."): tensor.to(device) for key, tensor in tensors.items()},
        config=json.loads((folder / "config.json").read_text()).get("quantization_config", {}),
        **load_file(folder / "expected.safetensors"),
    )


def changed(config, changes):
    """A copy with `changes`, whose keys may be dotted. "group" is compressed-tensors' only config group."""
    config = copy.deepcopy(config)
    for path, value in changes.items():
        *parents, key = re.sub(r"^group\.", "config_groups.group_0.", path).split(".")
        functools.reduce(dict.__getitem__, parents, config)[key] = value
    return config


def words(values, bits, per_word=None):
    """int32 [rows, words]: each row as a bit stream, or with `per_word` values in each word."""
    rows = []
    for row in values.tolist():
        starts = [i // per_word * 32 + i % per_word * bits if per_word else i * bits for i in range(len(row))]
        stream = sum(value << start for value, start in zip(row, starts))
        rows.append([stream >> at & 0xFFFFFFFF for at in range(0, starts[-1] + bits, 32)])
    return torch.tensor(rows).int()
