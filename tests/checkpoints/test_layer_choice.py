"""Which layers a config quantizes, in which format, and that prebuild agrees."""

import json

import pytest
import torch

import kgen
from kgen import Format, Weight, prebuild
from kgen.checkpoints.methods import method_of
from kgen.checkpoints.reader import Reader
from kgen.commands.model_config import ModelConfig
from tests.checkpoints.files import changed, opened
from tests.layers import normal, random_weight
from tests.mock_driver import mocked
from tests.sandbox import empty_cache, python

Q, GATE, ROUTER = (f"model.layers.1.{name}" for name in ("self_attn.q_proj", "mlp.gate_proj", "mlp.gate"))
LAYERS = [Q, GATE, ROUTER, "lm_head"]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
SIZES = {"hidden_size": 384, "intermediate_size": 1200, "num_attention_heads": 6, "vocab_size": 50}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("gptq_w4_g128_sym", {}, [Q, GATE, ROUTER]),
        ("gptq_w4_g128_sym", {"lm_head": True}, LAYERS),
        (
            "gptq_w4_g128_sym",
            {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.gate"]]},
            [Q, ROUTER],
        ),
        ("gptq_w4_g128_sym", {"dynamic": {r"+:.*mlp": {"bits": 8}, r"-:.*\.gate$": {}}}, [Q, GATE]),
        ("awq_w4_g128", {"modules_to_not_convert": ["gate", "lm_head"]}, [Q, GATE]),
        ("fp8_block128", {}, [Q, GATE, ROUTER]),
        ("fp8_block128", {"ignored_layers": ["model.layers.*.self_attn", "model.layers.10"]}, LAYERS[1:]),
        ("bitnet_bitlinear", {"modules_to_not_convert": ["mlp"]}, [Q]),
        ("ct_w8a16", {"ignore": ["re:.*gate$", Q]}, [GATE, "lm_head"]),
        ("ct_w8a16", {"ignore": ["Linear"]}, []),
        ("ct_w8a16", {"group.targets": ["re:.*_proj", "Embedding"]}, [Q, GATE]),
    ],
)
def test_ignore_lists(fixtures, name, changes, expected):
    method = method_of(changed(opened(fixtures, name).config, changes))
    assert [layer for layer in LAYERS if method.layout(layer, ["Linear"])] == expected


def test_gptq_overrides_need_the_layers_name(fixtures):
    file = opened(fixtures, "gptq_w3_g32_descact")
    config = GPTQ | {"dynamic": {r".*\.1\..*q_proj": {"bits": 3, "group_size": 32, "desc_act": True}}}
    assert torch.equal(kgen.from_checkpoint(file.tensors, config, name=Q).dequantize().half(), file.weight)
    assert method_of(config).layout(GATE, []).format == Format("w4a16")
    with pytest.raises(kgen.KgenError, match="pass the layer's name"):
        kgen.from_checkpoint(file.tensors, config)


def test_the_closest_config_group_wins(fixtures):
    config = opened(fixtures, "ct_w8a16").config
    group = config["config_groups"]["group_0"]
    for bits, target in [(4, "re:.*mlp"), (2, ROUTER)]:
        config["config_groups"][target] = changed(group, {"targets": [target], "weights.num_bits": bits})
    assert [method_of(config).layout(name, ["Linear"]).format.bits for name in LAYERS[:3]] == [8, 4, 2]
    config["config_groups"]["rival"] = changed(group, {"targets": ["re:.*gate_proj"]})
    with pytest.raises(kgen.KgenError, match=f"layer {GATE}: several config_groups"):
        Reader(config).load(GATE, {})


def test_a_float_layer_is_left_alone_unless_the_config_lists_every_one(fixtures):
    floats = {"weight": normal(4, 8), "bias": normal(4)}
    for name in ("gptq_w4_g128_sym", "awq_w4_g128", "fp8_block128"):
        assert Reader(opened(fixtures, name).config).load(ROUTER, floats) is None
    file = opened(fixtures, "ct_fp8_channel")
    reader = Reader(file.config)
    assert reader.load("lm_head", floats) is None
    with pytest.raises(kgen.KgenError, match="weight must be torch.float8_e4m3fn"):
        reader.load(ROUTER, floats)
    with pytest.raises(kgen.KgenError, match="layer lm_head: the config leaves it unquantized"):
        reader.load("lm_head", file.tensors)


def model(folder, config, **more):
    (folder / "config.json").write_text(json.dumps(SIZES | {"quantization_config": config} | more))
    return ModelConfig.read(folder)


def described(w):
    return (w.format, tuple(w.shape), w._gemm_k)


@pytest.mark.parametrize("tp", [2, 3, 6])
def test_prebuild_foresees_every_ranks_shard(tmp_path, tp):
    listed = model(tmp_path, GPTQ).weights(tp)
    for k in (384, 1200):
        w = random_weight("w4a16", 384, k, "cpu")
        for start in range(0, k, k // tp):
            assert described(w.shard(1, start, start + k // tp)) in listed


def test_prebuild_foresees_heads_fused_scales_and_wide_scales(fixtures, tmp_path):
    head = (Format("w4a16"), (50, 384), 384)
    assert head not in model(tmp_path, GPTQ).weights()
    assert head in model(tmp_path, GPTQ | {"lm_head": True}).weights()

    halves = [
        kgen.quantize(normal(1200, 384) * size, "fp8", weight_scale="tensor", activation_scale="token")
        for size in (1, 2)
    ]
    assert described(Weight.cat(halves)) in model(tmp_path, {"quant_method": "fp8"}).weights()

    weights = model(tmp_path, opened(fixtures, "ct_w8a16").config, dtype="float32").weights()
    assert {weight.format.scale_bits for weight in weights} == {16, 32}

    (tmp_path / "quantize_config.json").write_text(
        json.dumps({"bits": 3, "group_size": 64, "desc_act": True})
    )
    assert {weight.format for weight in model(tmp_path, None).weights()} == {Format("w3a16", group_size=64)}
    with pytest.raises(kgen.KgenError, match="act-order.*KGEN_RECORD"):
        model(tmp_path, None).weights(2)


def test_a_recorded_run_prebuilds_gathers_and_static_quantizers(fixtures, tmp_path, monkeypatch):
    def run():
        with mocked() as mock:
            for w in (whole, whole.shard(1, 5, 200), static):
                kgen.linear(normal(1, w.shape[1]), w)
        return len(mock.functions)

    files = (opened(fixtures, name) for name in ("gptq_w4_g128_descact", "ct_fp8_tensor_static"))
    whole, static = (kgen.from_checkpoint(file.tensors, file.config) for file in files)
    empty_cache(tmp_path / "first", monkeypatch)
    monkeypatch.setenv("KGEN_RECORD", str(tmp_path / "used.jsonl"))
    assert run() == 6
    empty_cache(tmp_path / "second", monkeypatch)
    assert prebuild.main(["--manifest", str(tmp_path / "used.jsonl"), "--max-m", "1"]) == 0
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    assert run() == 6


def test_reading_a_config_needs_no_torch():
    assert python("-c", "import sys, kgen.checkpoints.methods; print('torch' in sys.modules)") == "False\n"


def test_prebuild_foresees_bitsandbytes_blocks_that_cross_rows(fixtures, tmp_path):
    file = opened(fixtures, "bnb_nf4")
    state = "weight.quant_state.bitsandbytes__nf4"
    text = json.dumps(json.loads(bytes(file.tensors[state].tolist())) | {"shape": [384, 96]})
    w = kgen.from_checkpoint(file.tensors | {state: torch.tensor(list(text.encode())).byte()}, file.config)
    assert torch.equal(w.dequantize().bfloat16(), file.weight.view(384, 96))
    assert described(w) in model(tmp_path, file.config, intermediate_size=96).weights()
