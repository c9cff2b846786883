"""No setting that may change the tensors' meaning is passed over."""

import json

import pytest
import torch

import kgen
from tests.checkpoints.files import changed, opened
from tests.layers import normal, relative_error

LAYER = "model.layers.0.self_attn.q_proj"
GPTQMODEL_FP8 = {
    "bits": 8,
    "group_size": -1,
    "desc_act": False,
    "lm_head": False,
    "method": "fp8",
    "quant_method": "fp8",
    "format": "float8_e4m3fn",
    "checkpoint_format": "float8_e4m3fn",
    "pack_dtype": "int32",
    "meta": {"quantizer": ["gptqmodel:7.7.0"]},
    "weight_scale_method": "row",
    "weight_scale_semantics": "inverse",
}


def inverse_scaled(method):
    """The tensors, their settings, and the floats that they stand for."""
    shape, tile = {"tensor": ((), (256, 384)), "row": ((256,), (1, 384)), "block": ((2, 3), (128, 128))}[
        method
    ]
    divisors = 1000 + 5000 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
    codes = (normal(256, 384).float() * 50).to(torch.float8_e4m3fn)
    floats = codes.float() / torch.kron(divisors.reshape(256 // tile[0], -1), torch.ones(tile))
    settings = {"weight_scale_method": method, "weight_block_size": tile if method == "block" else None}
    return {"weight": codes, "weight_scale_inv": divisors}, settings, floats


@pytest.mark.parametrize("method", ["tensor", "row", "block"])
def test_gptqmodels_fp8_scales_divide(method):
    tensors, settings, floats = inverse_scaled(method)
    w = kgen.from_checkpoint(tensors, GPTQMODEL_FP8 | settings)
    assert w.format.weight_scale == method and relative_error(w.dequantize(), floats) < 1e-6


def test_gptqmodels_fp8_honours_its_per_layer_settings():
    tensors, settings, floats = inverse_scaled("block")
    config = GPTQMODEL_FP8 | {"lm_head": True, "dynamic": {"-:.*mlp": {}, "+:.*(q_proj|head)": settings}}
    for name in (LAYER, "lm_head"):
        assert relative_error(kgen.from_checkpoint(tensors, config, name=name).dequantize(), floats) < 1e-6
    with pytest.raises(kgen.KgenError, match="leaves it unquantized"):
        kgen.from_checkpoint(tensors, config, name="model.layers.0.mlp.up_proj")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("fp8_block128", "weight_scale_semantics", "logarithmic"),
        ("fp8_block128", "weight_scale_method", "column"),
        ("fp8_block128", "format", "float8_e4m3fnuz"),
        ("fp8_block128", "moe_quant_algo", "NVFP4"),
        ("fp8_block128", "rotation", "hadamard"),
        ("gptq_w4_g128_sym", "activation", {"bits": 8}),
        ("gptq_w4_g128_sym", "data_type", "nf4"),
        ("gptq_w4_g128_sym", "method", "qqq"),
        ("gptq_w4_g128_sym", "dynamic", {"+:.*": {"novel": 1}}),
        ("awq_w4_g128", "adapter", {"rank": 8}),
        ("awq_w4_g128", "novel", False),
        ("gptq_w4_g128_sym", "novel", 1),
        ("bitnet_bitlinear", "novel", 1),
        ("bnb_nf4", "novel", 1),
        ("orbitquant_w4a4", "novel", 1),
        ("ct_fp8_channel", "novel", 1),
        ("ct_fp8_channel", "group.novel", 1),
        ("ct_fp8_channel", "group.weights.sub_block_structure", [8, 8]),
        ("ct_fp8_channel", "group.input_activations.novel", 1),
    ],
)
def test_a_setting_that_kgen_cannot_honour_is_refused_by_name(fixtures, name, key, value):
    file = opened(fixtures, name)
    with pytest.raises(kgen.KgenError, match=f"{key.rpartition('.')[2]}.* is not supported"):
        kgen.from_checkpoint(file.tensors, changed(file.config, {key: value}), name=LAYER)


def test_real_writers_settings_are_known(fixtures):
    unknown = []
    for path in (*fixtures.glob("configs/*.json"), *fixtures.glob("checkpoints/*/*config.json")):
        config = json.loads(path.read_text())
        with pytest.raises(kgen.KgenError) as refusal:  # at the latest, for its lack of tensors
            kgen.from_checkpoint({}, config.get("text_config", {}) | config, name=LAYER)
        if "does not know" in str(refusal.value):
            unknown.append(path.stem)
    # These say "fp8", and hold their experts in NVFP4.
    assert sorted(unknown) == ["nvidia--DeepSeek-V4-Flash-NVFP4", "nvidia--DeepSeek-V4-Pro-NVFP4"]


@pytest.mark.parametrize(
    ("name", "kind", "arguments"),
    [
        ("gptq_w4_g128_sym", "GPTQConfig", {"bits": 4}),
        ("awq_w4_g128", "AwqConfig", {}),
        ("fp8_block128", "FineGrainedFP8Config", {}),
        ("bitnet_bitlinear", "BitNetQuantConfig", {}),
        ("bnb_nf4", "BitsAndBytesConfig", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    ],
)
def test_transformers_own_settings_are_known(fixtures, name, kind, arguments):
    file, config = opened(fixtures, name), getattr(pytest.importorskip("transformers"), kind)(**arguments)
    got, expected = (kgen.from_checkpoint(file.tensors, each).dequantize() for each in (config, file.config))
    assert torch.equal(got, expected)
