"""Manifests and model configs, as kgen writes them and as people save them."""

import json

import pytest

from kgen import prebuild
from kgen.commands.model_config import ModelConfig
from kgen.errors import KgenError
from kgen.formats import Format
from kgen.formats.spelling import spell_format
from kgen.formats.weights.borrowed import laid_out
from kgen.kernels import manifest, space
from kgen.kernels.compat import TransposeScalesSpec, bitnet_problem, gptq_problem
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import QuantizeSpec, RotateSpec
from tests.sandbox import empty_cache

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": None,
    "torch_dtype": "float16",
}
LLAMA_SHAPES = {(4096, 4096), (1024, 4096), (6144, 4096), (14336, 4096), (28672, 4096), (4096, 14336)}
LAYER = Problem(Format("w4a16", group_size=None, symmetric=True), 96, 512, "sm_90a", "f16", "f16")
LINE = {
    "version": 1,
    "scheme": "w4a16:group_size=none,symmetric=true",
    "n": 96,
    "k": 512,
    "arch": "sm_90a",
    "dtype": "f16",
}

SAVINGS = {
    "plain": lambda value: json.dumps(value).encode(),
    "mark and CRLF": lambda value: json.dumps(value, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda value: (json.dumps(value) + "\r\n\r\n").encode("utf-16"),
}


@pytest.fixture
def saved(tmp_path):
    def save(value, saving="plain"):
        path = tmp_path / "my model/config.json"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(value if isinstance(value, bytes) else SAVINGS[saving](value))
        return path

    return save


def test_every_kind_of_need_survives_a_manifest(saved):
    needs = [
        LAYER,
        Problem(laid_out(Format("fp8"), "bytes", scale_rows=1), 8, 128, "sm_89", "f16", "bf16"),
        bitnet_problem("sm_80", (16, 32), 256),
        gptq_problem("sm_86", 3, 32, 8, 64, "f16"),
        space.candidates(LAYER, 100)[-1],
        QuantizeSpec("sm_120", Format("fp8", ue8m0=True), 256, "f32"),
        RotateSpec("sm_100", 192, 64, "bf16", "i64"),
        TransposeScalesSpec("sm_90a", True, False),
    ]
    assert manifest.read(saved("\n".join(map(manifest.line_of, needs * 2)).encode())) == needs


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("value", [LINE, [LINE, LINE]])
def test_a_manifest_reads_however_it_was_saved(saved, saving, value):
    assert manifest.read(saved(value, saving)) == [LAYER]


def test_arch_retargets_a_manifest(saved):
    assert [need.arch for need in manifest.read(saved(LINE), ["sm_80", "sm_120"])] == ["sm_80", "sm_120"]


ROTATE = {"version": 1, "kernel": "rotate", "arch": "sm_80", "k": 64, "hadamard": 64, "dtype": "f16"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE | {"version": 2}, "version must be 1; got 2"),
        (LINE | {"n": "96"}, "n cannot be '96': input should be a valid integer"),
        (LINE | {"k": 0}, "k must be from 1"),
        (LINE | {"exact": "yes"}, "exact cannot be 'yes'"),
        (LINE | {"storage": "x; y"}, "storage must be one of"),
        (LINE | {"shape": "8x8"}, "no field 'shape'"),
        (LINE | {"tiling": "mma tokens=0"}, "no tiling"),
        ({"version": 1, "arch": "sm_80"}, "it has no scheme"),
        ({"version": 1}, "no arch"),
        (ROTATE | {"kernel": "../prelude"}, "kernel must be one of"),
        (ROTATE | {"index": "int; int x"}, "index cannot be"),
        (ROTATE | {"dtype": "i64"}, "there is no rotate kernel"),
        (7, "expected a JSON object"),
    ],
)
def test_a_bad_line_is_named_with_its_number(saved, line, cause):
    path = saved(f"{json.dumps(LINE)}\n\n{json.dumps(line)}\n".encode())
    with pytest.raises(KgenError, match=f"config.json, line 3: .*{cause}"):
        manifest.read(path)


@pytest.mark.parametrize(
    ("text", "cause"), [(b"\n", "lists nothing"), (b'{"version": 1,', "not valid JSON.*line 1")]
)
def test_an_empty_or_cut_manifest_is_refused(saved, text, cause):
    with pytest.raises(KgenError, match=cause):
        manifest.read(saved(text))


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("config", [LLAMA, {"hidden_size": 1152, "vision_config": {}, "text_config": LLAMA}])
def test_a_config_reads_however_it_was_saved(saved, saving, config):
    model = ModelConfig.read(saved(config, saving).parent)
    assert (set(model.shapes()), model.dtype) == (LLAMA_SHAPES, "float16")


def test_shards_split_heads_and_copy_the_last_key_value_head(saved):
    model = ModelConfig.read(saved(LLAMA))
    from_hidden = {(n, 4096) for n in (1024, 256, 1536, 3584, 7168)}
    assert set(model.shapes(4)) == from_hidden | {(4096, 1024), (4096, 3584)}
    assert {(128, 4096), (256 + 2 * 128, 4096)} < set(model.shapes(16))
    with pytest.raises(KgenError, match="--tp 3 does not divide num_attention_heads = 32"):
        model.shapes(3)


def test_a_head_size_of_its_own_is_followed(saved):
    assert {(8192, 4096), (4096, 8192)} < set(ModelConfig.read(saved(LLAMA | {"head_dim": 256})).shapes())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"n_embd": 768}, "has no hidden_size.*--shape"),
        (LLAMA | {"hidden_size": "4096"}, "hidden_size in .* must be an integer"),
        (LLAMA | {"kv_lora_rank": 512}, "latent attention"),
        (LLAMA | {"num_local_experts": 8}, "experts"),
        (LLAMA, "no quantization_config.*--scheme"),
        (LLAMA | {"quantization_config": {"quant_method": "hqq"}}, "'hqq'.*--scheme"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, "has no 'bits'"),
        (LLAMA | {"quantization_config": {"quant_method": "kgen"}}, "saved by kgen.*--scheme.*--manifest"),
        ([LLAMA], "must hold a JSON object"),
        (b"version https://git-lfs", "not valid JSON"),
    ],
)
def test_a_config_that_cannot_be_used_names_the_cause(saved, config, cause):
    with pytest.raises(KgenError, match=cause):
        model = ModelConfig.read(saved(config))
        model.shapes(), model.weights()


@pytest.mark.parametrize(
    ("checkpoint", "spelling"),
    [
        ("llama_ct_w4a16", "w4a16:symmetric=true"),
        ("llama_gptq_w4_g32_descact_sharded", "w4a16:group_size=32"),
        ("gptq_w8_channel_sym", "w8a16:group_size=none,symmetric=true"),
        ("awq_w4_g64_bias", "w4a16:group_size=64"),
        ("ct_w8a8_int_channel", "w8a8"),
        ("ct_fp8_block", "fp8"),
        ("ct_fp8_channel", "fp8:weight_scale=row,activation_scale=token"),
        ("fp8_block128", "fp8"),
        ("bitnet_bitlinear", "w2a8"),
    ],
)
def test_a_quantized_checkpoint_names_its_own_format(fixtures, saved, checkpoint, spelling):
    config = json.loads((fixtures / "checkpoints" / checkpoint / "config.json").read_text())
    formats = {weight.format for weight in ModelConfig.read(saved(LLAMA | config)).weights()}
    assert list(map(spell_format, formats)) == [spelling]


def test_prebuild_takes_a_models_shapes_format_and_further_shapes(saved, tmp_path, monkeypatch, capsys):
    empty_cache(tmp_path, monkeypatch)
    path = saved(LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}})
    flags = ["--model", str(path.parent), "--shape", "128256x4096", "--arch", "sm_90a", "--max-m", "1"]
    assert prebuild.main([*flags, "--dry-run"]) == 0
    listing = capsys.readouterr().out
    assert all(f"w4a16_group_size_64_{n}x{k}_" in listing for n, k in LLAMA_SHAPES | {(128256, 4096)})
    assert all(f"kgen_{kind}_{k}" in listing for kind in ("gather", "norm_f16") for k in (4096, 14336))
    assert all(f"_28672x4096_{gate}_" in listing for gate in ("silu", "gelu", "gelu_tanh"))
    assert "14 kernels" in listing
