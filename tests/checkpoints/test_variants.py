"""Legal files that no fixture shows, packed here with Python's integers."""

import pytest
import torch

import kgen
from kgen.checkpoints.reader import Reader
from kgen.formats.activations.rotated import RotatedActivations, seeded_rotation
from kgen.formats.lloyd_max import lloyd_max_levels
from tests.checkpoints.files import changed, opened, words
from tests.layers import assert_matches_reference, integers, normal, relative_error


def gptq_file(codes, qzeros, scales, bits):
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T.half()}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("writer", ["v2", "autogptq", "gptqmodel"])
def test_the_least_and_the_greatest_zero_point_side_by_side(bits, writer):
    top, codes = (1 << bits) - 1, integers(0, 1 << bits, 32, 32)
    zeros = torch.tensor([[0, top, 0, 0, top, top, 1, (top + 1) // 2] * 4])
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}
    if writer == "v2":
        qzeros, config["checkpoint_format"] = words(zeros, bits), "gptq_v2"
    elif writer == "gptqmodel" and bits != 3:
        qzeros = (words(zeros, bits).long() - words(torch.ones_like(zeros), bits)).int()
    else:
        qzeros = words((zeros - 1) & top, bits)
    config["meta"] = {"quantizer": [f"{writer}:1.0"]}
    w = kgen.from_checkpoint(gptq_file(codes, qzeros, torch.ones(32, 1), bits), config)
    assert torch.equal(w.dequantize(), (codes - zeros.T).float())


@pytest.mark.parametrize(("stored", "used"), [(1024, 128), (256, 128), (192, 64), (96, 32)])
@pytest.mark.parametrize("act_order", [False, True])
def test_wide_groups_repeat_their_scales(stored, used, act_order):
    k, groups = 1088, -(-1088 // stored)
    codes, zeros, scales = integers(0, 16, 8, k), integers(0, 16, groups, 8), normal(8, groups).half()
    g_idx = (seeded_rotation(k)[0] if act_order else torch.arange(k)) // stored
    config = {"bits": 4, "group_size": stored, "desc_act": act_order, "format": "gptq_v2"}
    w = kgen.from_checkpoint(gptq_file(codes, words(zeros, 4), scales, 4) | {"g_idx": g_idx}, config)
    assert w.format.group_size == used and ("g_idx" in w.state_dict()) == act_order
    assert torch.equal(w.dequantize(), (codes.float() - zeros.T[:, g_idx]) * scales[:, g_idx])


@pytest.mark.parametrize(
    ("name", "changes", "dropped"),
    [
        ("gptq_w4_g128_sym", {"quant_method": None}, ["g_idx"]),
        ("gptq_w4_g128_sym", {"quant_method": "GPTQ", "sym": None}, []),
        ("gptq_w4_g128_descact", {"desc_act": None}, []),
        ("gptq_w4_channel_asym", {"desc_act": True}, []),
        ("gptq_v2_w4_g128_asym", {"checkpoint_format": None}, []),
        ("gptq_w4_g128_zero0_gptqmodel", {"meta.quantizer": "GPTQModel:0.9"}, []),
        ("awq_w4_g128", {"version": "GEMM"}, []),
        ("awq_w4_g128", {"version": None, "format": "gemm", "backend": "auto"}, []),
        ("ct_w3a16_padded", {"version": None, "group.format": None}, []),
        ("ct_w3a16_dense", {"format": "mixed-precision", "version": "0.17.0"}, []),
        ("ct_w4a16_actorder_group", {"group.weights.actorder": "dynamic"}, []),
        ("ct_w4a16_actorder_group", {"group.weights.actorder": True, "group.weights.strategy": None}, []),
        ("ct_fp8_block", {"group.format": "naive-quantized", "sparsity_config": {"format": "dense"}}, []),
    ],
)
def test_other_spellings_read_the_same(fixtures, name, changes, dropped):
    file = opened(fixtures, name)
    config = {key: value for key, value in changed(file.config, changes).items() if value is not None}
    tensors = {key: tensor for key, tensor in file.tensors.items() if key not in dropped}
    w = kgen.from_checkpoint(tensors, {"quantization_config": config})
    assert torch.equal(w.dequantize().to(file.weight.dtype), file.weight)


@pytest.mark.parametrize(("version", "per_word"), [("0.17.0", 10), ("0.18.1.dev3", None)])
@pytest.mark.parametrize("k", [100, 384])  # both packings take 10 words for 100 codes
def test_three_bit_zero_points_follow_their_codes_packing(fixtures, version, per_word, k):
    groups = -(-k // 128)
    codes, zeros, scales = integers(0, 8, 40, k), integers(0, 8, groups, 40), normal(40, groups)
    tensors = {
        "weight_packed": words(codes, 3, per_word),
        "weight_zero_point": words(zeros, 3, per_word).T,
        "weight_scale": scales,
        "weight_shape": torch.tensor([40, k]),
    }
    config = opened(fixtures, "ct_w3a16_dense").config
    config = changed(config, {"version": version, "group.weights.symmetric": False})
    g_idx = torch.arange(k) // 128
    expected = (codes.float() - zeros.T[:, g_idx]) * scales[:, g_idx]
    assert torch.equal(kgen.from_checkpoint(tensors, config).dequantize(), expected)
    if k == 100:
        with pytest.raises(kgen.KgenError, match="both 3-bit packings fit K = 100"):
            kgen.from_checkpoint(tensors, changed(config, {"version": None}))


def test_unpacked_signed_codes_and_zero_points_with_float32_scales(fixtures):
    codes, zeros, scales = integers(-8, 8, 5, 256), integers(-8, 8, 5, 2), normal(5, 2, dtype=torch.float32)
    config = changed(opened(fixtures, "ct_w4a16_g128_asym").config, {"group.format": "int-quantized"})
    tensors = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
    w = kgen.from_checkpoint(tensors | {"weight_g_idx": torch.full((256,), -1)}, config)
    assert w.format.scale_bits == 32
    assert torch.equal(
        w.dequantize().view(5, 2, 128), (codes.view(5, 2, 128) - zeros[..., None]) * scales[..., None]
    )


def test_packed_four_bit_weights_with_static_int8_inputs(fixtures):
    file = opened(fixtures, "ct_w4a16_channel_sym")
    config = changed(file.config, {"group.input_activations": {"num_bits": 8, "strategy": "tensor"}})
    w = kgen.from_checkpoint(file.tensors | {"input_scale": torch.tensor(0.25)}, config)
    assert w.format == kgen.Format("w4a8") and w.state_dict()["input_scale"].tolist() == [0.25]
    assert torch.equal(w.dequantize().half(), file.weight)


def test_ue8m0_never_rounds_a_files_scales_and_may_hold_them_as_bytes(fixtures):
    file = opened(fixtures, "fp8_block128")
    config = file.config | {"scale_fmt": "ue8m0"}
    w = kgen.from_checkpoint(file.tensors, config)
    assert w.format.ue8m0 and torch.equal(w.state_dict()["scales"], file.tensors["weight_scale_inv"])
    exponents = torch.tensor([[0, 1, 120], [127, 128, 254]], dtype=torch.uint8)
    w = kgen.from_checkpoint(file.tensors | {"weight_scale_inv": exponents}, config)
    assert torch.equal(w.state_dict()["scales"].double(), 2 ** (exponents.double() - 127))


@pytest.mark.parametrize("names", [("weight_scale_inv", "activation_scale"), ("weight_scale", "input_scale")])
def test_fp8_with_one_scale_and_static_inputs(fixtures, names):
    file = opened(fixtures, "ct_fp8_tensor_static")
    tensors = dict(zip(names, (file.tensors["weight_scale"][0], file.tensors["input_scale"][0])))
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    w = kgen.from_checkpoint(tensors | {"weight": file.tensors["weight"]}, config)
    assert torch.equal(w.dequantize().bfloat16(), file.weight)
    assert torch.equal(w.state_dict()["input_scale"], file.tensors["input_scale"].float())


@pytest.mark.parametrize("name", ["bitnet_bitlinear", "bitnet_autobitlinear"])
def test_only_autobitlinear_scales_its_bias(fixtures, name):
    file, bias, norm = opened(fixtures, name), normal(96), normal(384)
    tensors = file.tensors | {"bias": bias, "rms_norm.weight": norm}
    loaded = Reader(file.config | {"use_rms_norm": True, "rms_norm_eps": 1e-5}).load("up_proj", tensors)
    factor = file.tensors["weight_scale"].float() if "auto" in name else 1
    assert torch.equal(loaded.bias.float(), bias.float() * factor)
    assert torch.equal(loaded.norm[0], norm) and loaded.norm[1] == 1e-5


def test_online_bitnet_is_made_ternary_as_in_training():
    config = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    tensors = {"weight": torch.tensor([[0.25, -4.0], [1.5, -2.25]]), "bias": torch.ones(2)}
    w, bias, _ = Reader(config).load("up_proj", tensors)
    assert w.dequantize().tolist() == [[0, -2], [2, -2]] and bias.tolist() == [1, 1]
    assert Reader(config).load("lm_head", tensors) is None


def test_bitnet_tiles_give_q_k_and_v_their_unequal_parts():
    ones = torch.full((96, 16), -1, dtype=torch.int8)  # every code is 3, which means 1
    w = kgen.from_checkpoint({"weight": ones, "weight_scale": torch.tensor([1.0, 2, 3, 0]).bfloat16()}, {})
    assert w.dequantize()[:, 0].tolist() == [1] * 64 + [2] * 16 + [3] * 16


@pytest.mark.parametrize(("bits", "activation_bits"), [(2, 4), (3, 3), (4, 2)])
def test_a_two_bit_orbitquant_model_may_keep_layers_wider(fixtures, device, bits, activation_bits):
    changes = {"weight_bits": 2, "activation_bits": activation_bits, "rotation_seed": 7, "block_size": 32}
    config = opened(fixtures, "orbitquant_w4a4").config | changes
    codes, norms = integers(0, 1 << bits, 96, 384), normal(96).abs()
    stream = words(codes.view(24, -1), bits).view(torch.uint8).flatten()
    tensors = {"packed_weight_indices": stream.to(device), "row_norms": norms.to(device)}
    w = kgen.from_checkpoint(tensors, config, shape=(96, 384))
    rotated = torch.tensor(lloyd_max_levels(384, bits))[codes.int()] * norms[:, None]
    rotation = dict(zip(("permutation", "signs"), seeded_rotation(384, 7)))
    assert relative_error(w.dequantize(), RotatedActivations(32).unrotated(rotated, rotation)) < 0.004

    x = normal(5, 384, dtype=torch.float16, device=device)
    tokens = kgen.quantize_activation(x, w)
    assert (tokens.values & 15).unique().tolist() == list(range(1 << activation_bits))
    assert_matches_reference(kgen.linear(tokens, w), tokens, w)
    with pytest.raises(kgen.KgenError, match=r"several \(K, bits\).*shape="):
        kgen.from_checkpoint(tensors, config)
