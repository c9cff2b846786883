"""from_pretrained, on other tools' checkpoints and on kgen's own."""

import json
import shutil
import weakref
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import kgen
from kgen.models.files import TensorFiles
from kgen.models.normed import NormedLinear
from tests.layers import normal, relative_error
from tests.models.tiny import HERE, TOKENS, llama, load, logits, products, transformers

LLAMAS = ["llama_ct_w4a16", "llama_gptq_w4_g128_sym", "llama_gptq_w4_g32_descact_sharded"]
DOWN = "model.layers.1.mlp.down_proj"


def check_logits(model, folder):
    expected = load_file(folder / "expected.safetensors")
    error = relative_error(logits(model, expected["input_ids"]), expected["logits"])
    assert error < (0.008 if model.dtype == torch.float16 else 0.03)


def rewrite(folder, change_tensors=None, **settings):
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if change_tensors:
        change_tensors(tensors)
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def gptq(fixtures, tmp_path):
    """A copy that a test may change."""
    for file in (fixtures / "checkpoints/llama_gptq_w4_g128_sym").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    return tmp_path


@pytest.mark.parametrize("name", LLAMAS)
def test_a_checkpoint_gives_its_logits_on_the_cpu_and_again_once_saved(fixtures, name, tmp_path):
    folder = fixtures / "checkpoints" / name
    model = load(folder, device="cpu", dtype=torch.float16)
    with products() as spy:
        check_logits(model, folder)
    assert spy.call_count == 8
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, device="cpu")), logits(model))


@pytest.mark.parametrize("name", LLAMAS)
def test_a_checkpoint_gives_its_logits_on_the_kernels(fixtures, name, device):
    check_logits(load(fixtures / "checkpoints" / name, device=device), fixtures / "checkpoints" / name)


@pytest.mark.parametrize(("scheme", "head"), [("w4a4", False), ("w3a16", True), ("fp8", False)])
def test_a_model_that_kgen_quantized_saves_in_shards_and_loads(scheme, head, tmp_path):
    model = llama(tie_word_embeddings=True, attention_bias=True)
    kgen.quantize_model(model, scheme, skip=DOWN, head=head, progress=False)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = load(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert torch.equal(logits(loaded), logits(model)) and type(loaded.get_submodule(DOWN)) is torch.nn.Linear
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) != head
    assert loaded.generate(TOKENS[:1].to(HERE), eos_token_id=None).shape == (1, 8)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "qwen3"])
def test_a_float_checkpoint_is_quantized_as_it_loads(kind, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=64, num_key_value_heads=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path)
    original, loaded = logits(model), load(tmp_path, format="w8a16", device="cpu")
    assert torch.equal(logits(loaded), logits(kgen.quantize_model(model, "w8a16", progress=False)))
    assert 0 < relative_error(logits(loaded), original) < 0.02


@pytest.mark.parametrize("differs", [True, False])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(differs, tmp_path):
    model = llama("cpu")
    if not differs:
        model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.config.tie_word_embeddings = True
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, format="w8a16", device="cpu")
    loaded.save_pretrained(tmp_path / "again")
    for each in loaded, load(tmp_path / "again", device="cpu"):
        assert relative_error(logits(each), logits(model)) < 0.02
        assert each.config.tie_word_embeddings != differs
        assert (each.lm_head.weight is each.model.embed_tokens.weight) != differs


def test_a_head_of_its_own_leaves_the_other_tied_places_their_values(tmp_path):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")}
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(d_model=32, vocab_size=96, **sizes)
    ).bfloat16()
    model.lm_head.weight = torch.nn.Parameter(normal(96, 32))
    model.save_pretrained(tmp_path)
    load(tmp_path, format="w8a16", device="cpu").save_pretrained(tmp_path / "again")
    loaded = load(tmp_path / "again", device="cpu")
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert torch.equal(loaded.model.decoder.embed_tokens.weight, model.model.shared.weight)


def test_skipped_layers_load_as_floats(tmp_path):
    model = transformers.LlamaForSequenceClassification(llama("cpu").config).bfloat16()
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, format="w4a16", skip=["score", "layers.1"], device="cpu")
    for name in ("score", DOWN):
        assert torch.equal(loaded.get_submodule(name).weight, model.get_submodule(name).weight)
    assert isinstance(loaded.model.layers[0].mlp.down_proj, kgen.Linear)


def test_no_more_than_one_float_layer_is_ever_held(tmp_path):
    llama("cpu").save_pretrained(tmp_path)
    read, matrices, held = TensorFiles.read, [], []

    def watched(files, keys, device):
        tensors = read(files, keys, device)
        for name in [name for name, key in keys.items() if "_proj" in key]:
            matrices.append(weakref.ref(tensors[name].untyped_storage()))
            held.append(sum(matrix() is not None for matrix in matrices))
        return tensors

    with patch.object(TensorFiles, "read", watched):
        load(tmp_path, format="w4a16")
    assert held == [1] * 14


def test_ignored_and_overridden_layers_are_honoured(gptq):
    up = "model.layers.0.mlp.up_proj"

    def change(tensors):
        for leaf in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{DOWN}.{leaf}"]
        tensors[f"{DOWN}.weight"] = normal(hidden, inner).half()
        tensors[f"{up}.qweight"] = tensors[f"{up}.qweight"].repeat(2, 1)
        tensors[f"{up}.qzeros"] = torch.full_like(tensors[f"{up}.qzeros"].repeat(1, 2), 0x7F7F7F7F)

    hidden, inner = load(gptq, device="cpu").get_submodule(DOWN).weight.shape
    rewrite(gptq, change, dynamic={f"-:{DOWN}": {}, f"+:{up}": {"bits": 8}})
    model = load(gptq, device="cpu")
    assert type(model.get_submodule(DOWN)) is torch.nn.Linear
    assert [model.get_submodule(up.replace("up", x)).weight.format.bits for x in ("gate", "up")] == [4, 8]
    assert logits(model).isfinite().all()


def test_autogptqs_file_names_and_needless_tensors_are_accepted(gptq):
    def change(tensors):
        tensors[f"{DOWN}.bias"] = torch.zeros_like(tensors[f"{DOWN}.scales"][0])
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)

    rewrite(gptq, change)
    config = json.loads((gptq / "config.json").read_text())
    del config["quantization_config"]
    (gptq / "config.json").write_text(json.dumps(config))
    (gptq / "model.safetensors").rename(gptq / "gptq_model-4bit-128g.safetensors")
    (gptq / "answers").mkdir()
    (gptq / "expected.safetensors").rename(gptq / "answers/expected.safetensors")
    model = load(gptq, device="cpu", attn_implementation="eager")
    check_logits(model, gptq / "answers")
    assert model.get_submodule(DOWN).bias is None and model.config._attn_implementation == "eager"


def test_bitnets_input_norms_are_applied_and_saved(tmp_path):
    def change(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            n, k = tensors[key].shape
            tensors[key] = torch.full((n // 4, k), 0b10010010, dtype=torch.uint8)
            tensors[f"{key}_scale"] = torch.tensor([50.0]).bfloat16()
            tensors[key.replace("weight", "rms_norm.weight")] = normal(k)

    llama("cpu").save_pretrained(tmp_path)
    rewrite(tmp_path, change, quant_method="bitnet", use_rms_norm=True, rms_norm_eps=0.5)
    model = load(tmp_path, device="cpu")
    down, x = model.get_submodule(DOWN), normal(3, 256)
    normed = x.float() * (x.float().square().mean(-1, keepdim=True) + 0.5).rsqrt() * normal(256)
    assert (
        isinstance(down, NormedLinear) and relative_error(down(x), normed @ down.weight.dequantize().T) < 0.05
    )
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again", device="cpu")), logits(model))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), {}, "must hold model.norm.weight"),
        (lambda t: t.pop(f"{DOWN}.scales"), {}, f"layer {DOWN}: .*scales"),
        (lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(4)}), {}, "no place .*act.scales"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), {}, "model.norm.weight must have shape"),
        (None, {"bits": 8}, "layer model.layers.0.self_attn.q_proj: "),
        (None, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (None, {"quant_method": "kgen", "version": 2}, "upgrade kgen"),
    ],
)
def test_files_that_disagree_with_the_model_are_refused(gptq, change, settings, message):
    rewrite(gptq, change, **settings)
    with pytest.raises(kgen.KgenError, match=message):
        load(gptq, device="cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitnet", "quantization_mode": "online"}, "needs linear_class"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "got only floats.*format="),
        ({"quant_method": "kgen", "version": 1}, "got only floats.*format="),
    ],
)
def test_a_quantized_config_over_floats_is_refused(settings, message, tmp_path):
    llama("cpu").save_pretrained(tmp_path)
    rewrite(tmp_path, **settings)
    with pytest.raises(kgen.KgenError, match=message):
        load(tmp_path, device="cpu")


def test_bad_arguments_and_folders_are_named(gptq):
    def refused(message, path=gptq, **options):
        with pytest.raises(kgen.KgenError, match=message):
            load(path, **options)

    refused("quantized already", format="w4a16")
    refused("skip must be empty", skip="mlp")
    refused("no setting 'device_map'", device_map="auto")
    refused("dtype must be", dtype=torch.int8)
    refused("must be a folder", gptq / "missing")
    llama("cpu").save_pretrained(gptq / "float")
    refused("pass format=", gptq / "float")
    refused("'score', which matches none", gptq / "float", format="w4a16", skip="score")
    (gptq / "model.safetensors").write_bytes((gptq / "model.safetensors").read_bytes()[:-1])
    refused("whole safetensors file")
    (gptq / "config.json").unlink()
    refused("config.json")
