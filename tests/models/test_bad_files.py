"""A bad file gets a KgenError that names it, and never a hang."""

import json
import shutil

import pytest
import torch

import kgen
from kgen import prebuild
from tests.checkpoints.files import opened
from tests.models.tiny import load

DEEP, HUGE = "[" * 100_000 + "]" * 100_000, "9" * 5000
BROKEN = {"list": "[]", "truncated": '{"a": 1', "deep": f'{{"a": {DEEP}}}', "huge": f'{{"a": {HUGE}}}'}
# json reads these two, and they overflow later.
OVERSIZED = {"nested": '{"a": ' + "[" * 600 + "]" * 600 + "}", "long": f'{{"a": {HUGE[:400]}}}'}
SLOW = r"(.|.|.|.|.|.|.|.|.|.|.|.|.|.|.|.)*\d{5}"
LAYER = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(fixtures, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(fixtures / "checkpoints/llama_gptq_w4_g128_sym" / name, tmp_path / name)
    return tmp_path


def change(folder, quantization=None, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= quantization or {}
    (folder / "config.json").write_text(json.dumps(config | settings))


def check_refused(folder, message):
    with pytest.raises(kgen.KgenError, match=message):
        load(folder, device="cpu")


def check_prebuild_refuses(folder, capsys, name="config.json"):
    assert prebuild.main(["--model", str(folder), "--arch", "sm_90a", "--max-m", "1", "--dry-run"]) != 0
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("kind", BROKEN | OVERSIZED)
@pytest.mark.parametrize("name", ["config.json", "quantize_config.json", "generation_config.json"])
def test_broken_json(folder, name, kind, capsys):
    if name == "quantize_config.json":
        change(folder, quantization_config=None)
    (folder / name).write_text((BROKEN | OVERSIZED)[kind])
    check_refused(folder, name)
    if name != "generation_config.json":
        check_prebuild_refuses(folder, capsys, name)


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_index_or_header(folder, kind):
    header = BROKEN[kind].encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    check_refused(folder, "model.safetensors must be")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_bytes(header)
    check_refused(folder, "model.safetensors.index.json")


@pytest.mark.parametrize("value", [0, -1, "8", 1.5, 10**9])
@pytest.mark.parametrize("key", ["hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size"])
def test_a_bad_size(folder, key, value, capsys):
    with pytest.raises(kgen.KgenError, match=key):
        load(folder, **{key: value})
    change(folder, **{key: value})
    check_refused(folder, f"{key} in .*config.json")
    check_prebuild_refuses(folder, capsys)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_hidden_layers": 1025},
        {"vision_config": {"depth": 10**9}},
        {"num_labels": 10**9},
        {"num_local_experts": 10**9},
        {"head_dim": -8},
        {"head_dim": "8"},
        {"quantization_config": "gptq"},
        {"quantization": {"dynamic": {f"-:{SLOW}": {}}, "lm_head": True}},
        {"quantization": {"dynamic": {"-:((a{1000}){1000}){1000}": {}}}},
        {"quantization": {"dynamic": {"-:" + "(" * 40 + "a" + ")+" * 40: {}}}},
        {"quantization": {"dynamic": {"-:" + "(" * 5000 + ")" * 5000: {}}}},
    ],
)
def test_a_setting_beyond_the_limits(folder, settings, capsys):
    change(folder, **settings)
    check_refused(folder, "config.json")
    check_prebuild_refuses(folder, capsys)


@pytest.mark.parametrize("settings", [{"hidden_act": "none"}, {"architectures": 3}, {"dtype": "none"}])
def test_a_setting_that_transformers_trips_on(folder, settings):
    change(folder, **settings)
    check_refused(folder, "config.json")


def test_a_pattern_that_backtracks_is_answered_or_refused(fixtures):
    file = opened(fixtures, "ct_w8a16")

    def read(pattern):
        return kgen.from_checkpoint(file.tensors, file.config | {"ignore": [f"re:{pattern}"]}, name=LAYER)

    assert read("(.*.*)*X").shape == file.weight.shape
    with pytest.raises(kgen.KgenError, match="must match within"):
        read(SLOW)


def test_a_config_in_memory_has_the_same_limits(fixtures):
    file, deep = opened(fixtures, "gptq_w4_g128_sym"), []
    for _ in range(100_000):
        deep = [deep]
    for bits, message in ((deep, "nested at most 32 deep"), (10**5000, "at most 64 bits")):
        with pytest.raises(kgen.KgenError, match=message):
            kgen.from_checkpoint(file.tensors, file.config | {"bits": bits})


@pytest.mark.parametrize("kind", BROKEN | OVERSIZED)
def test_bitsandbytes_own_json(fixtures, kind):
    file, name = opened(fixtures, "bnb_nf4"), "weight.quant_state.bitsandbytes__nf4"
    state = torch.tensor(list((BROKEN | OVERSIZED)[kind].encode()), dtype=torch.uint8)
    with pytest.raises(kgen.KgenError, match=name):
        kgen.from_checkpoint(file.tensors | {name: state}, file.config)


def test_labels_and_sizes_by_layer_are_not_taken_for_the_models_sizes(folder):
    change(folder, label2id={"layers": 2000, "d_model": 0}, other_config={"num_heads": [0, 8]})
    assert isinstance(load(folder, device="cpu").model.layers[0].mlp.down_proj, kgen.Linear)
