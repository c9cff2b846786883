"""prebuild --model and tune --model, on the model that transformers builds."""

import json
import re
from contextlib import nullcontext, suppress
from unittest.mock import patch

import pytest
import torch

import kgen
from kgen import prebuild, tune
from kgen.checkpoints.methods import method_of
from kgen.commands.model_config import ModelConfig
from kgen.formats import weight_format
from tests.checkpoints.files import sample
from tests.mock_driver import mocked
from tests.models.architectures import tiny
from tests.models.test_other_writers import GPTQ, Folder, by_row, fp8_rows, gptq
from tests.models.tiny import HERE, TOKENS, llama, load, transformers
from tests.sandbox import empty_cache, python

LLAMA = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig.read(folder)


def test_public_configs_list_every_layer_of_their_models(fixtures):
    by_type = {}
    for path in sorted((fixtures / "configs").glob("*.json")):
        by_type.setdefault(json.loads(path.read_text()).get("model_type"), path)
    configs = [each for each in map(ModelConfig.read, by_type.values()) if each.built]
    assert len(configs) > 30
    for config in configs:
        model, shapes = config.built._model, set()
        kept = [each for each in (model.get_output_embeddings(),) if each is not None]
        for name, module in model.named_modules():
            if type(module) is torch.nn.Linear and module not in kept and name not in config.built._wide:
                shapes.add(tuple(module.weight.shape))
            elif isinstance(module, transformers.Conv1D):
                shapes.add(tuple(module.weight.T.shape))
            elif hasattr(module, "has_gate") or type(module).__name__ == "Llama4TextExperts":
                stacks = [each for each in module.parameters(recurse=False) if each.dim() == 3]
                shapes |= {
                    tuple((each.mT if getattr(module, "is_transposed", True) else each).shape)
                    for each in stacks
                }
        listed = config.layers([kgen.Format("w8a16")], 1)
        joined = {each.weight.shape for each in listed if each.projection.siblings}
        assert {each.weight.shape for each in listed} == shapes | joined, config.path


def test_sizes_and_the_type_are_those_that_transformers_takes(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 384, "num_attention_heads": 4, "dtype": "bfloat16"}
    model = read(tmp_path, {"model_type": "gemma3", "dtype": "float16", "text_config": text})
    assert (4 * 256, 384) in model.shapes() and model.dtype == "float16"


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_shards_are_those_that_the_keys_give_without_transformers(tp, tmp_path):
    built = read(tmp_path, LLAMA)
    guessed = read(tmp_path, {key: value for key, value in LLAMA.items() if key != "model_type"})
    assert built.built and not guessed.built and set(built.shapes(tp)) == set(guessed.shapes(tp))
    with pytest.raises(kgen.KgenError, match="--tp 3 does not divide"):
        built.shapes(3)


def test_without_transformers_a_model_is_still_listed_with_a_warning(tmp_path):
    read(tmp_path, LLAMA)
    script = "import sys; sys.modules['transformers'] = sys.modules['torch'] = None; sys.stderr = sys.stdout"
    flags = ["--model", tmp_path, "--scheme", "w4a16", "--arch", "sm_90a", "--max-m", 1, "--dry-run"]
    listing = python("-c", f"{script}; from kgen.prebuild import main; sys.exit(main())", *flags)
    assert "_1536x512_silu" in listing and "may miss layers" in listing


def test_tp_leaves_out_the_shards_that_cannot_be_cut(tmp_path, caplog):
    model = read(
        tmp_path, LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128] * 2}}
    )
    assert (512, 384) in {each.shape for each in model.weights(2)} and not caplog.text
    assert {each.shape for each in model.weights(4)} == {(128, 512), (384, 512), (512, 128)}
    assert "shares of 192" in caplog.text
    with pytest.raises(kgen.KgenError, match="start must be a multiple of 128"):
        kgen.quantize(torch.ones(512, 768), "fp8").shard(1, 192, 384)


@pytest.mark.parametrize("tp", [2, 4, 8, 16])
@pytest.mark.parametrize("name", ["ct_w4a8", "ct_w4afp8", "ct_mxfp4xfp8", "ct_fp8a16_block", "ct_mxfp8"])
def test_tp_lists_a_layers_shards_if_and_only_if_they_can_be_cut(name, tp, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 384, "num_attention_heads": 16, "num_hidden_layers": 1}
    settings, k, made = sample(name).config, 384 // tp, set()
    asked = method_of(settings).layouts[0].format
    for format in (asked, weight_format(asked).general_format):
        w = kgen.quantize(torch.ones(8, 384), format)
        with suppress(kgen.KgenError):
            shards = [w.shard(1, rank * k, (rank + 1) * k) for rank in range(tp)]
            made |= {(each.format, len(each.tensors.get("columns", range(k)))) for each in shards}
    listed = read(tmp_path, sizes | {"quantization_config": settings}).weights(tp)
    assert {(w.format, w.gemm_k) for w in listed if w.shape == (2048, k)} == made


@pytest.mark.parametrize(
    ("pattern", "packer", "settings"),
    [
        ("w[123]", fp8_rows, by_row(["lm_head", "re:.*self_attn"])),
        ("_proj", gptq, GPTQ | {"dynamic": {"-:.*block_sparse_moe": {}}}),
        ("w[123]|q_proj", gptq, GPTQ | {"modules_in_block_to_quantize": [["w1", "w2", "w3", "q_proj"]]}),
    ],
)
def test_a_checkpoint_lists_just_the_layers_that_its_config_quantizes(pattern, packer, settings, tmp_path):
    model = Folder(tmp_path, "mixtral").pack(pattern, packer).load(settings)
    products = [
        p for m in model.modules() if isinstance(m, kgen.Linear) for p in m._products([torch.bfloat16])
    ]
    listed = [each.weight for each in ModelConfig.read(tmp_path).layers([], 1) if each.usual]
    assert {(w.format, w.shape) for w in listed} == {(p.weight.format, p.weight.shape) for p in products}


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_prebuilt_model_generates_with_no_compiler(model_type, tmp_path, monkeypatch):
    empty_cache(tmp_path / "cache", monkeypatch)
    tiny(model_type).save_pretrained(tmp_path)
    arch = [] if HERE == "cuda" else ["--arch", "sm_90a"]
    assert prebuild.main(["--model", str(tmp_path), "--scheme", "w4a16", "--max-m", "5", *arch]) == 0
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    model = load(tmp_path, format="w4a16")
    with mocked() if HERE == "cpu" else nullcontext() as mock:
        assert model.generate(TOKENS[:1].to(HERE), max_new_tokens=2, eos_token_id=None).shape == (1, 7)
    assert mock is None or mock.launches


def test_tune_takes_the_layers_that_loading_makes(tmp_path):
    llama("cpu").save_pretrained(tmp_path)
    with (
        mocked(),
        patch("kgen.runtime.devices.required_gpu") as gpu,
        patch("kgen.tuning.search.tune", return_value=0) as search,
    ):
        gpu.return_value.arch = "sm_90a"
        assert tune.main(["--model", str(tmp_path), "--scheme", "w4a16", "--m", "1"]) == 0
    problems = {point.problem for point in search.call_args.args[0]}
    expected = {(256, 128, ""), (128, 128, ""), (512, 128, "silu"), (128, 256, "")}
    assert {(each.n, each.k, each.epilogue.label) for each in problems} == expected


@pytest.mark.parametrize("flags", ["--scheme w4a16", "--scheme w4a16 --shape 8x8 --tp 2"])
def test_tune_says_what_it_lacks(flags, capsys):
    with pytest.raises(SystemExit):
        tune.main(flags.split())
    assert re.search("error: .*--model", capsys.readouterr().err)


def test_a_model_with_no_plan_is_cut_by_its_keys_with_a_warning(tmp_path, caplog):
    model = read(tmp_path, LLAMA | {"model_type": "bert"})
    assert (512, 384) in model.shapes(2) and "no plan for cutting" in caplog.text
