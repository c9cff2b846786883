"""What kgen cannot read exactly is refused, with the layer and the cause."""

import pytest
import torch

import kgen
from kgen.checkpoints.reader import Reader
from tests.checkpoints.files import NAMES, SAMPLES, changed, opened

LAYER = "model.layers.3.mlp.up_proj"
OPTIONAL = {("modelopt_nvfp4", "input_scale"), ("sglang_w4afp8", "input_scale")}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq_w4_g128_sym", {"quant_method": "hqq"}, "'hqq' is not supported"),
        ("gptq_w4_g128_sym", {"checkpoint_format": "gptq_v2"}, "decode to 8; got 7 to 7 as gptq_v2"),
        ("gptq_w4_g128_asym", {"sym": True}, "sym or checkpoint_format is wrong"),
        ("gptq_w4_g128_asym", {"sym": "false"}, "sym must be true or false"),
        ("gptq_w4_g128_sym", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq_w4_g128_sym", {"format": "bitblas"}, "'bitblas' is not supported"),
        ("gptq_w4_g128_sym", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq_v2_w4_g128_asym", {"format": "gptq"}, "contradicts itself"),
        ("gptq_w4_g128_sym", {"pack_dtype": "int16"}, "'int16' is not supported"),
        ("gptq_w4_g128_sym", {"bits": 5}, "bits = 5 is not supported"),
        ("gptq_w4_g128_sym", {"bits": "4"}, "bits must be an integer"),
        ("gptq_w4_g128_sym", {"bits": 8}, r"qzeros must have shape \[2, 24\]"),
        ("gptq_w4_g128_ragged_k", {"bits": 3}, "multiple of 3 rows"),
        ("gptq_w4_g128_sym", {"group_size": 64}, r"qzeros must have shape \[6, 12\]"),
        ("gptq_w4_g128_sym", {"group_size": 16}, "multiple of 32"),
        ("gptq_w4_g128_sym", {"group_size": 0}, "multiple of 32"),
        ("gptq_w4_g128_sym", {"dynamic": {"-:(": {}}}, "broken regular expression"),
        ("gptq_w4_g128_sym", {"dynamic": {"-:.*up_proj": {}}}, "leaves it unquantized"),
        ("gptq_w4_g128_descact", {"desc_act": False}, "no act-order"),
        (
            "gptq_w4_g128_sym",
            {"quant_method": "awq", "checkpoint_format": None, "is_marlin_format": None},
            "scales must have shape",
        ),
        (
            "awq_w4_g128",
            {"quant_method": "gptq", "zero_point": None, "version": None},
            "qzeros must have shape",
        ),
        ("bitnet_bitlinear", {"quantization_mode": "online"}, "needs linear_class = 'autobitlinear'"),
        ("awq_w4_g128", {"version": "gemv"}, "'gemv' is not supported"),
        ("awq_w4_g128", {"backend": "llm-awq"}, "'llm-awq' is not supported"),
        ("awq_w4_g128", {"zero_point": False}, "zeros of a symmetric format"),
        ("awq_w4_g128", {"modules_to_not_convert": "gate"}, "must be a list of names"),
        ("ct_w4a16_g128_sym", {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("ct_w4a16_g128_sym", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("ct_w4a16_g128_sym", {"group.format": "marlin-24"}, "'marlin-24' is not supported"),
        ("ct_w4a16_g128_sym", {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 must be an object"),
        ("ct_w4a16_g128_sym", {"config_groups": {}}, "must hold a group"),
        ("ct_w4a16_g128_sym", {"group.weights.num_bits": 8}, "96 words a row"),
        ("ct_w4a16_g128_sym", {"group.weights.actorder": "group"}, "must hold 'weight_g_idx'"),
        ("ct_w4a16_g128_sym", {"group.input_activations": {"num_bits": 4}}, "num_bits = 4 is not supported"),
        ("ct_w4a16_g128_asym", {"group.weights.symmetric": True}, "weight_zero_point must be zero"),
        ("ct_w4a16_actorder_group", {"group.weights.actorder": "weight"}, "no act-order"),
        ("ct_w8a8_int_channel", {"group.input_activations.symmetric": False}, "no zero point"),
        ("ct_fp8_channel", {"group.input_activations.type": "int"}, "the weights are float"),
        ("ct_w8a8_int_channel", {"group.output_activations": {"num_bits": 8}}, "output_activations"),
        ("ct_fp8_channel", {"group.weights.num_bits": 6}, "num_bits = 6 is not supported"),
        ("ct_fp8_channel", {"group.weights.strategy": "tensor"}, "must hold one value"),
        ("ct_fp8_block", {"group.weights.block_structure": [96, 128]}, "blocks must be 128 by 128"),
        ("ct_fp8_block", {"group.input_activations.group_size": 64}, "group_size = 64"),
        ("ct_fp8_tensor_static", {"group.input_activations.dynamic": True}, "no meaning .*input_scale"),
        ("fp8_block128_ragged_n", {"weight_block_size": [96, 128]}, "blocks must be 128 by 128"),
        ("fp8_block128", {"activation_scheme": "static"}, "must hold 'activation_scale'"),
        ("fp8_block128", {"fmt": "e5m2"}, "'e5m2' is not supported"),
        ("bitnet_bitlinear", {"linear_class": "other"}, "'other' is not supported"),
        ("orbitquant_w4a4", {"codebook_version": None}, "no key means 1"),
        ("orbitquant_w4a4", {"fused_layout": {"version": 1}}, "fused_layout"),
        ("orbitquant_w4a4", {"activation_bits": 8}, "activation_bits = 8"),
        ("orbitquant_w4a4", {"block_size": 256}, "must divide K"),
        ("ct_w5a16", {"group.weights.num_bits": 1}, "num_bits = 1 is not supported"),
        ("ct_mxfp8", {"group.weights.group_size": 64}, "group_size = 64 is not supported"),
        ("ct_mxfp8", {"group.format": "mxfp6-pack-quantized"}, "'mxfp6-pack-quantized' is not supported"),
        ("gptqmodel_w4afp8", {"activation": "w4a8"}, "mode = 'w4a8' is not supported"),
        ("gptqmodel_w4afp8", {"activation.novel": 1}, "novel = 1 is not supported"),
        (
            "auto_round_w4",
            {"packing_format": "auto_round:llm_compressor"},
            "llm_compressor' is not supported",
        ),
        ("auto_round_w4", {"data_type": "mx_fp"}, "'mx_fp' is not supported"),
        ("auto_round_w4", {"act_bits": 8}, "act_bits = 8 is not supported"),
        ("auto_round_w4", {"rotation_config": {"block": 32}}, "rotation_config = .* is not supported"),
        ("auto_round_w4", {"bits": 16}, "leaves every layer in floats"),
        ("auto_round_w3_asym", {"packing_format": None}, "has no 'packing_format'"),
        ("modelopt_nvfp4", {"quantization.quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ' is not supported"),
        ("modelopt_nvfp4", {"quantization.group_size": 32}, "group_size = 32 is not supported"),
        ("modelopt_nvfp4", {"quantization.pre_quant_scale": True}, "pre_quant_scale = True is not supported"),
        ("modelopt_nvfp4", {"quantization.lora_rank": 8}, "lora_rank = 8 is not supported"),
        ("modelopt_nvfp4", {"quantization.quant_algo": "MIXED_PRECISION"}, "must name the layers"),
        (
            "modelopt_nvfp4",
            {"quantization.quant_algo": "FP8", "quantization.group_size": None},
            "must be torch.float8",
        ),
        ("sglang_w4afp8", {"group_size": 64}, "group_size = 64 is not supported"),
        ("sglang_w4afp8", {"weight_block_size": [32, 32]}, "blocks must be 128 by 128"),
        ("gpt_oss", {"novel": 1}, "novel = 1 is not supported"),
    ],
)
def test_a_config_that_is_unknown_or_disagrees_with_its_tensors(fixtures, name, changes, cause):
    file = opened(fixtures, name)
    with pytest.raises(kgen.KgenError, match=f"^layer {LAYER}: .*{cause}"):
        kgen.from_checkpoint(file.tensors, changed(file.config, changes), name=LAYER)


@pytest.mark.parametrize(
    ("name", "key", "spoil", "cause"),
    [
        ("gptq_w4_g128_descact", "g_idx", lambda t: t + 1, "g_idx must be from 0 to 2"),
        ("gptq_w4_g128_descact", "g_idx", lambda t: t - 1, "g_idx must be from 0 to 2"),
        ("gptq_w4_g128_descact", "g_idx", torch.zeros_like, "some have no column"),
        ("gptq_w4_g128_sym", "scales", lambda t: t / 0, "scales must be finite"),
        ("gptq_w4_g128_sym", "qweight", lambda t: t.tolist(), "qweight must be a torch.Tensor"),
        ("gptq_w4_g128_sym", "qweight", lambda t: t.to("meta"), "qweight must be on the CPU or a CUDA"),
        ("ct_w8a16", "weight_shape", lambda t: t * 0, r"weight_shape\[0\]"),
        ("ct_fp8_tensor_static", "input_scale", torch.zeros_like, "input_scale must be positive"),
        ("fp8_block128", "weight", lambda t: t.view(torch.float8_e5m2), "weight must be torch.float8_e4m3fn"),
        ("fp8_block128", "weight_scale_inv", lambda t: t.byte(), "weight_scale_inv must be torch.bfloat16"),
        ("bitnet_bitlinear", "weight", lambda t: t | 3, "ternary"),
        ("bitnet_bitlinear", "weight_scale", torch.zeros_like, "scales must be finite"),
        ("bitnet_gpu_int2", "weight_scale", torch.ones_like, "one or two scales"),
        ("bitnet_gpu_int2", "weight", lambda t: t.byte(), "the config is empty"),
    ],
)
def test_a_spoiled_tensor(fixtures, name, key, spoil, cause):
    file = opened(fixtures, name)
    with pytest.raises(kgen.KgenError, match=f"^layer {LAYER}: .*{cause}"):
        Reader(file.config).load(LAYER, file.tensors | {key: spoil(file.tensors[key])})


@pytest.mark.parametrize("name", [*NAMES, *SAMPLES])
def test_no_tensor_can_be_missing_cut_retyped_or_unexplained(fixtures, name):
    file = opened(fixtures, name)
    spoiled = [file.tensors | {"lora_A": torch.ones(1)}]
    for key, tensor in file.tensors.items():
        cuts = [tensor.narrow(dim, 0, size - 1) for dim, size in enumerate(tensor.shape)]
        spoiled += [
            file.tensors | {key: each} for each in (*cuts, torch.atleast_1d(tensor)[:0], tensor.double())
        ]
        optional = key in ("bias", "input_global_scale") or (name, key) in OPTIONAL
        if not optional and (key != "g_idx" or file.config["desc_act"]):
            spoiled.append({other: each for other, each in file.tensors.items() if other != key})
    for tensors in spoiled:
        with pytest.raises(kgen.KgenError, match=f"^layer {file.name}: "):
            Reader(file.config).load(file.name, tensors, file.weight.shape)


def test_what_a_weight_cannot_carry_is_not_dropped_in_silence(fixtures):
    file = opened(fixtures, "bitnet_autobitlinear")
    for extra, cause in [
        ({"bias": torch.ones(96)}, "multiplying"),
        ({"rms_norm.weight": torch.ones(384)}, "norm"),
    ]:
        with pytest.raises(kgen.KgenError, match=cause):
            kgen.from_checkpoint(file.tensors | extra, file.config)
    with pytest.raises(kgen.KgenError, match="must hold 'rms_norm.weight'"):
        Reader(file.config | {"use_rms_norm": True}).load(LAYER, file.tensors)


def test_wrong_arguments(fixtures):
    file = opened(fixtures, "awq_w4_g128")
    prefixed = {f"layer.{key}": tensor for key, tensor in file.tensors.items()}
    for arguments, keywords, cause in [
        ((prefixed, file.config), {}, "with no prefix"),
        ((list(file.tensors), file.config), {}, "tensors must be a dict"),
        ((file.tensors, "awq"), {}, "config must be a quantization_config"),
        ((file.tensors, {"hidden_size": 384}), {}, "has no 'quant_method'"),
        ((file.tensors, file.config), {"shape": (384, 96)}, r"shape \[384, 96\]; got \[96, 384\]"),
        ((file.tensors, file.config), {"shape": 96}, "shape must be"),
        ((file.tensors, file.config), {"name": 3}, "name must be a string"),
    ]:
        with pytest.raises(kgen.KgenError, match=cause):
            kgen.from_checkpoint(*arguments, **keywords)
