"""Each sample decodes to its writer's own values, in the scheme that the file asks for and the card has."""

import pytest
import torch

import kgen
from kgen.checkpoints.methods import method_of
from kgen.checkpoints.reader import Reader
from kgen.checkpoints.widening import format_on
from kgen.formats.spelling import parse_format
from tests.checkpoints.files import SAMPLES, changed, sample, words
from tests.emulator import emulated
from tests.integrations.documented import lines_under
from tests.layers import integers, normal, relative_error
from tests.mock_driver import mocked

HERE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = {
    "auto_round_w3_asym": "w3a16",
    "auto_round_w4": "w4a16:symmetric=true",
    "auto_round_w4_asym": "w4a16",
    "auto_round_w5_in_w4": "w5a16:group_size=64,symmetric=true",
    "ct_fp8a16_block": "fp8a16",
    "ct_fp8a16_channel": "fp8a16:weight_scale=row",
    "ct_fp8a16_tensor": "fp8a16:weight_scale=tensor",
    "ct_mxfp4xfp8": "mxfp4:activations=fp8",
    "ct_mxfp8": "mxfp8",
    "ct_mxfp8a16": "mxfp8",
    "ct_w2a8": "w2a8:group_size=128",
    "ct_w3a8": "w3a16:symmetric=true",
    "ct_w4a8": "w4a8:group_size=128",
    "ct_w4a8_asym": "w4a8:group_size=128,symmetric=false",
    "ct_w4afp8": "w4afp8",
    **{f"ct_w{bits}a16": f"w{bits}a16:symmetric=true" for bits in (5, 6, 7)},
    "fbgemm_fp8": "fp8:weight_scale=row,activation_scale=token",
    "gpt_oss": "mxfp4",
    **{f"gptqmodel_w{bits}": f"w{bits}a16" for bits in (3, 5, 7)},
    "gptqmodel_w4afp8": "w4afp8",
    "gptqmodel_w6": "w6a16:symmetric=true",
    "modelopt_fp8": "fp8:weight_scale=tensor,activation_scale=token",
    "modelopt_fp8_block": "fp8a16",
    "modelopt_fp8_channel": "fp8:weight_scale=row,activation_scale=token",
    "modelopt_mxfp4_fp8": "mxfp4:activations=fp8",
    "modelopt_mxfp8": "mxfp8",
    "modelopt_nvfp4": "nvfp4",
    "modelopt_nvfp4a16": "nvfp4",
    "sglang_w4afp8": "w4afp8",
}
WIDENED = {
    "fbgemm_fp8": "fp8a16:weight_scale=row",
    "gptqmodel_w4afp8": "w4a16:symmetric=true",
    "ct_mxfp4xfp8": "mxfp4",
    "ct_w4a8": FORMATS["ct_w4a8"],
    "ct_w4afp8": "w4a16:symmetric=true",
    "modelopt_fp8": "fp8a16:weight_scale=tensor",
    "modelopt_fp8_channel": "fp8a16:weight_scale=row",
    "modelopt_mxfp4_fp8": "mxfp4",
    "sglang_w4afp8": "w4a16:symmetric=true",
}


def read(file, changes=None, **tensors):
    return kgen.from_checkpoint(file.tensors | tensors, changed(file.config, changes or {}), name=file.name)


def decodes_exactly(w, file):
    return torch.equal(w.dequantize().cpu().to(file.weight.dtype), file.weight)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_decodes_to_its_writers_values(name):
    w = read(file := sample(name))
    assert w.format == parse_format(FORMATS[name])
    assert w.format in [each.format for each in method_of(file.config).layouts]
    if name.startswith("modelopt_nvfp4"):  # three float32 roundings, of which one is the reciprocal's
        assert torch.allclose(w.dequantize(), file.weight, rtol=2**-22, atol=0)
    else:
        assert decodes_exactly(w, file)
    if "input_scale" in file.tensors and w.format.scheme != "nvfp4":
        assert w.state_dict()["input_scale"].item() == file.tensors["input_scale"].item()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_multiplies_as_its_values_do(name):
    """8-bit tokens cost about 2^-7 in int8 and 2^-5 in e4m3."""
    w, x = read(file := sample(name, HERE)), normal(5, 256, dtype=torch.float16)
    x = x * (100 * file.tensors["input_scale"].item() if "input_scale" in file.tensors else 1)
    most = 0.04 if "fp8" in FORMATS[name].replace("fp8a16", "").replace("mxfp8", "") else 0.015
    assert relative_error(kgen.linear(x.to(HERE), w), x.float() @ file.weight.float().T) < most


@pytest.mark.parametrize("name", ["ct_w4afp8", "sglang_w4afp8", "modelopt_mxfp4_fp8", "gpt_oss", "ct_w4a8"])
def test_the_environment_may_ask_for_fast_accumulation_where_a_scheme_has_it(monkeypatch, name):
    monkeypatch.setenv("KGEN_FAST_ACCUM", "1")
    with mocked(capabilities=[(9, 0)]):
        w = read(file := sample(name))
    assert w.format.options.get("fast_accum", False) == name.endswith("fp8")
    assert w.format == format_on(parse_format(FORMATS[name]), "sm_90a") and decodes_exactly(w, file)
    assert ("input_scale" in w.tensors) == ("input_scale" in read(file).tensors)


@pytest.mark.parametrize("card", [(8, 0), (8, 6), (8, 7), (8, 9)])
@pytest.mark.parametrize("name", WIDENED)
def test_a_card_without_fp8_gets_the_same_weights_against_16_bit_tokens(name, card):
    with mocked(capabilities=[card]):
        w = read(file := sample(name))
        assert Reader(file.config).load(file.name, file.tensors).weight.format == w.format
    assert w.format == parse_format((FORMATS if card == (8, 9) else WIDENED)[name])
    assert decodes_exactly(w, file)
    assert w.format == format_on(parse_format(FORMATS[name]), "sm_89" if card == (8, 9) else "sm_80")


@pytest.mark.parametrize(
    ("name", "arch"), [("modelopt_fp8", "sm_80"), ("fbgemm_fp8", "sm_86"), ("ct_w4afp8", "sm_80")]
)
def test_such_a_card_runs_them(emulator, name, arch):
    x = normal(5, 256, dtype=torch.bfloat16)
    with emulated(arch) as gpu:
        y = kgen.linear(x, read(file := sample(name)))
    assert len(gpu.launched) == 1 and relative_error(y, x.float() @ file.weight.float().T) < 2**-8


@pytest.mark.parametrize(
    ("name", "changes", "format"),
    [
        ("ct_w4a8_asym", {"group.input_activations.type": "float"}, "w4a16"),
        ("ct_w4afp8", {"group.input_activations.type": "int"}, "w4a8:group_size=128"),
        ("ct_mxfp4xfp8", {"group.input_activations.group_size": 32}, "mxfp4"),
        ("gptqmodel_w4afp8", {"activation": "w4afp8"}, "w4afp8"),
        (
            "gptqmodel_w4afp8",
            {"activation": {"mode": "w4a_nvfp4", "recipe": "nvidia"}},
            "w4a16:symmetric=true",
        ),
        ("auto_round_w4", {"packing_format": None, "block_name_to_quantize": ["model.layers"]}, None),
        ("auto_round_w5_in_w4", {"extra_config": {"k_pro[j]$": {"bits": 5, "group_size": 64}}}, None),
        ("auto_round_w4", {"extra_config": {"model.layers.0.self_attn.k": {"bits": 16}}}, None),
        ("modelopt_nvfp4", {"quant_method": "modelopt_fp4"}, None),
        ("modelopt_mxfp8", {"quant_method": None, "kv_cache_scheme": "FP8"}, None),
        ("sglang_w4afp8", {"quant_method": None, "quantization": {"quant_algo": "MIXED_PRECISION"}}, None),
    ],
)
def test_other_settings_over_the_same_tensors(name, changes, format):
    w = read(file := sample(name), changes)
    assert w.format == parse_format(format or FORMATS[name])
    assert torch.equal(w.dequantize(), read(file).dequantize())


@pytest.mark.parametrize(
    ("size", "format"), [(32, "w4a16:group_size=32,symmetric=true"), (256, "w4a8:group_size=128")]
)
def test_int8_tokens_with_groups_that_kgen_does_not_have(size, format):
    file, scales = sample("ct_w4afp8"), normal(32, 256 // size)
    w = read(
        file, {"group.input_activations.type": "int", "group.weights.group_size": size}, weight_scale=scales
    )
    assert w.format == parse_format(format)
    assert torch.equal(w.dequantize(), file.tensors["weight"] * scales.float().repeat_interleave(size, 1))


def test_act_order_keeps_tokens_16_bit_and_drops_their_static_scale():
    file, groups = sample("ct_w4afp8"), torch.arange(256) % 2
    static = {"group.input_activations.dynamic": False, "group.input_activations.strategy": "tensor"}
    w = read(
        file, static | {"group.weights.actorder": "group"}, weight_g_idx=groups, input_scale=torch.ones(1)
    )
    assert w.format.scheme == "w4a16"
    assert torch.equal(
        w.dequantize(), file.tensors["weight"] * file.tensors["weight_scale"].float()[:, groups]
    )


def test_mxfp8_scales_under_minimaxs_name():
    file = sample("modelopt_mxfp8")
    file.tensors["weight_scale_inv"] = file.tensors.pop("weight_scale")
    assert decodes_exactly(read(file), file)


def test_mxfp4_scales_too_far_apart_for_fp8_keep_tokens_16_bit():
    file = sample("modelopt_mxfp4_fp8")
    file.tensors["weight_scale"][3, 1] -= 20
    file.weight[3, 32:64] /= 2**20
    assert (w := read(file)).format == kgen.Format("mxfp4") and decodes_exactly(w, file)


@pytest.mark.parametrize("bits", [5, 6, 7])
def test_older_compressed_tensors_let_no_code_cross_a_word(bits):
    file, codes = sample(f"ct_w{bits}a16"), integers(0, 1 << bits, 32, 256)
    w = read(file, {"version": "0.17.0"}, weight_packed=words(codes, bits, 32 // bits))
    scales = file.tensors["weight_scale"].float().repeat_interleave(128, 1)
    assert torch.equal(w.dequantize(), (codes.float() - (1 << bits - 1)) * scales)


def test_gpt_oss_stacks_are_parted_by_the_documented_lines():
    file, name = sample("gpt_oss"), "model.layers.0.mlp.experts.gate_up_proj"
    tensors, floats = file.tensors | {"bias": normal(32)}, file.weight.float().view(4, 8, 256)
    stored = {f"{name}_{key}": each.unflatten(0, (4, 8)) for key, each in tensors.items()}
    names = {"kgen": kgen, "torch": torch, "stored": stored, "config": file.config}
    exec(lines_under("gpt-oss", "checkpoints"), names)
    rows = [0, 2, 4, 6, 1, 3, 5, 7]
    assert torch.equal(names["gate_up"].dequantize(), floats[:, rows])
    assert torch.equal(names["bias"], stored[f"{name}_bias"][:, rows])


MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a.0.mlp.experts": {"quant_algo": "NVFP4"}, "a.0.q_proj": {"quant_algo": "FP8"}},
}
LISTED = {"quant_algo": "FP8", "ignore": ["a.0*", "*.shared.*", "a.1.mlp.gate"]}
ROUND = sample("auto_round_w4").config | {"block_name_to_quantize": "a.0, a.1"}
ROUND |= {"extra_config": {"lm_head": {"bits": 8}, "a.1.mlp.gate": {"bits": 16}, ".*k_proj": {"bits": 2}}}


@pytest.mark.parametrize(
    ("config", "schemes"),
    [
        (MIXED, {"a.0.mlp.experts.7.up_proj": "nvfp4", "a.0.q_proj": "fp8", "a.1.q_proj": None}),
        (LISTED, {"a.0.q": None, "a.10.q": "fp8", "a.1.shared.up": None, "a.1.mlp.gate_proj": "fp8"}),
        (ROUND, {"a.1.mlp.gate": None, "a.1.mlp.gate_proj": "w4a16", "a.0.k_proj": "w2a16", "b.0.q": None}),
        (ROUND, {"lm_head": "w8a16"}),
        (
            {"quant_method": "w4afp8"},
            {"a.experts.0.up": "w4afp8", "a.shared_experts.up": "fp8", "lm_head": None},
        ),
        ({"quant_method": "mxfp4"}, {"a.experts.down_proj": "mxfp4", "a.q_proj": None}),
    ],
)
def test_which_layers_a_config_quantizes(config, schemes):
    layouts = {name: Reader(config).layout(name) for name in schemes}
    assert {name: layout and layout.format.scheme for name, layout in layouts.items()} == schemes
