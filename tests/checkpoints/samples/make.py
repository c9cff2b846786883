"""Writes the samples in this folder, each with its format's own tools: python make.py [WRITER ...]

It needs compressed-tensors, nvidia-modelopt, auto-round, gptqmodel, fbgemm-gpu-genai and sglang, and no GPU.
A sample is one layer's tensors, and under `expected` what the writer decodes them to. Its header has the
settings and the writer's version.
"""

import ast
import copy
import json
import logging
import sys
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file

LAYER, N, K = "model.layers.0.self_attn.k_proj", 32, 256


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": K, "intermediate_size": K, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.LlamaConfig(num_attention_heads=K // N, num_key_value_heads=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():  # so that neighbouring groups have unlike scales
        if parameter.dim() == 2:
            parameter.data.view(-1, 64).mul_(1 + 7 * torch.rand(parameter.numel() // 64, 1) ** 2)
    return model.requires_grad_(False)


def save(name, writer, settings, tensors, expected):
    header = {"writer": f"{writer} {version(writer)}", "settings": json.dumps(settings)}
    tensors = {key: each.detach().contiguous() for key, each in (tensors | {"expected": expected}).items()}
    save_file(tensors, Path(__file__).with_name(f"{name}.safetensors"), header)


def exported(folder):
    """The settings, and the layer's tensors."""
    stored = {
        key: each for path in Path(folder).glob("*.safetensors") for key, each in load_file(path).items()
    }
    settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    return settings, {key[len(LAYER) + 1 :]: each for key, each in stored.items() if key.startswith(LAYER)}


def compressed_tensors():
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    presets = "W2A8 W3A8 W4A8 W4AFP8 W5A16 W6A16 W7A16 MXFP8 MXFP8A16 MXFP4XFP8"
    schemes = {name.lower(): q.preset_name_to_scheme(name, ["Linear"]) for name in presets.split()}
    schemes["w4a8_asym"] = copy.deepcopy(schemes["w4a8"])
    schemes["w4a8_asym"].weights.symmetric = False
    for name, preset in {"tensor": "FP8", "channel": "FP8_DYNAMIC", "block": "FP8_BLOCK"}.items():
        weights = q.preset_name_to_scheme(preset, ["Linear"]).weights
        schemes[f"fp8a16_{name}"] = q.QuantizationScheme(targets=["Linear"], weights=weights)
    for name, scheme in schemes.items():
        model = llama()
        q.apply_quantization_config(
            model, q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
        )
        for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
            rows, columns = (*layer.weight_scale.shape, 1)[:2]
            tiles = layer.weight.view(rows, -1, columns, layer.in_features // columns)
            scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            layer.weight_scale.data.copy_(scales.view(layer.weight_scale.shape))
            if not scheme.weights.symmetric:
                layer.weight_zero_point.data.copy_(zeros)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            compressor.update_config(folder)
            compressor.decompress_model(model)
            save(f"ct_{name}", "compressed-tensors", *exported(folder), model.get_submodule(LAYER).weight)


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    by_block = {"block_sizes": {-1: 128, -2: 128}}
    kinds = {
        "fp8": (mtq.FP8_DEFAULT_CFG, qtensor.FP8QTensor, {}),
        "fp8_channel": (mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, qtensor.FP8QTensor, {}),
        "fp8_block": (mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, qtensor.FP8QTensor, by_block),
        "mxfp8": (mtq.MXFP8_DEFAULT_CFG, qtensor.MXFP8QTensor, {}),
        "mxfp4_fp8": (mtq.W4A8_MXFP4_FP8_CFG, qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}),
        "nvfp4": (mtq.NVFP4_DEFAULT_CFG, qtensor.NVFP4QTensor, {"block_sizes": {-1: 16}}),
        "nvfp4a16": (mtq.W4A16_NVFP4_CFG, qtensor.NVFP4QTensor, {"block_sizes": {-1: 16}}),
    }
    for name, (recipe, kind, more) in kinds.items():
        model = mtq.quantize(llama(), recipe, lambda model: model(torch.arange(64)[None]))
        for module in model.modules():  # exporting runs the model, and these have no CPU kernel
            if isinstance(module, mtq.nn.TensorQuantizer):
                module.disable_quant()
        with tempfile.TemporaryDirectory() as folder:
            export_hf_checkpoint(model, export_dir=folder)
            settings, tensors = exported(folder)
            beside = json.loads(Path(folder, "hf_quant_config.json").read_text())
        scale = tensors["weight_scale"]
        if kind is qtensor.FP8QTensor:
            scale = scale[:, 0, :, 0] if more else scale.view(-1, 1)
        codes = kind(torch.Size([N, K]), torch.float32, tensors["weight"])
        expected = codes.dequantize(scale=scale, double_scale=tensors.get("weight_scale_2"), **more)
        # Older releases wrote only the second form.
        save(
            f"modelopt_{name}",
            "nvidia-modelopt",
            beside if name in ("fp8", "nvfp4") else settings,
            tensors,
            expected,
        )


def auto_round():
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    kinds = {
        "w4": ("auto_round", {"bits": 4}),
        "w3_asym": ("auto_round", {"bits": 3, "sym": False}),
        "w4_asym": ("auto_round:auto_awq", {"bits": 4, "sym": False}),
        "w5_in_w4": ("auto_round", {"bits": 4, "layer_config": {"k_proj": {"bits": 5, "group_size": 64}}}),
    }
    for name, (format, options) in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = type("Tokenizer", (), {"save_pretrained": lambda *_, **__: None})()
            writer = AutoRound(llama(), tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options)
            writer.quantize_and_save(folder, format=format)
            settings, tensors = exported(next(Path(folder).rglob("config.json")).parent)
        bits, size = 32 * tensors["qzeros"].shape[1] // N, K // len(tensors["scales"])
        if "awq" in settings["packing_format"]:
            expected = dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"], bits, size)
        else:
            module = qlinear_torch_zp if "auto_gptq" in settings["packing_format"] else qlinear_torch
            (layer := module.QuantLinear(bits, size, K, N, False)).load_state_dict(tensors)
            expected = layer(torch.eye(K).half())
        save(f"auto_round_{name}", "auto-round", settings, tensors, expected.T)


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    kinds = {f"w{bits}": {"bits": bits, "sym": bits == 6, "format": "gptq_p"} for bits in (3, 5, 6, 7)}
    kinds["w4afp8"] = {"bits": 4, "sym": True, "activation": "w4afp8"}
    for name, options in kinds.items():
        config = QuantizeConfig(group_size=128, desc_act=False, offload_to_disk=False, **options)
        floats, middle = llama().get_submodule(LAYER).half(), 1 << (config.bits - 1)
        scales = floats.weight.view(N, -1, 128).abs().amax(-1) / (middle - 1)
        zeros = torch.full_like(scales, middle) if config.sym else torch.randint_like(scales, 2 * middle)
        sizes = {key: getattr(config, key) for key in ("bits", "group_size", "sym", "desc_act", "format")}
        layer = TorchLinear(in_features=K, out_features=N, bias=False, **sizes)
        layer.pack_original(floats, scales, zeros, torch.arange(K, dtype=torch.int32) // 128)
        layer.post_init()
        expected = layer.dequantize_weight().T.clone()
        if config.format == "gptq":  # as its writer does
            convert_gptq_v2_to_v1_format_module(layer, config)
        config.meta_set_versionable("quantizer", [f"gptqmodel:{version('gptqmodel')}"])
        save(f"gptqmodel_{name}", "gptqmodel", config.to_dict(), layer.state_dict(), expected)


def function_of(package, path, name, **scope):
    """One function of a module that cannot be imported without a GPU."""
    tree = ast.parse(distribution(package).locate_file(path).read_text())
    found = next(each for each in tree.body if getattr(each, "name", "") == name)
    found.decorator_list = []
    exec(ast.unparse(found), scope := scope | {"torch": torch, "Tensor": torch.Tensor})
    return scope[name]


def fbgemm():
    """transformers' writer, on FBGEMM's quantizer for the CPU. Its kernels multiply a row by its scale."""
    with patch("transformers.utils.is_fbgemm_gpu_available", return_value=False):
        from transformers.integrations import fbgemm_fp8

    fbgemm_fp8.quantize_fp8_per_row = function_of(
        "fbgemm-gpu-genai",
        "fbgemm_gpu/experimental/gemm/triton_gemm/fp8_gemm.py",
        "quantize_fp8_row",
        logger=logging.getLogger(),
        get_fp8_constants=lambda: (torch.float8_e4m3fn, None, 448.0, 1e-12),
    )
    floats = (model := llama()).get_submodule(LAYER).weight
    written = fbgemm_fp8.FbgemmFp8Quantize(None).convert({f"{LAYER}.weight": [floats]}, model)
    tensors = {key.removeprefix(f"{LAYER}."): each for key, each in written.items()}
    expected = tensors["weight"].float() * tensors["weight_scale"]
    assert (expected - floats).norm() < floats.norm() / 32
    save("fbgemm_fp8", "fbgemm-gpu-genai", transformers.FbgemmFp8Config().to_dict(), tensors, expected)


def sglang():
    """It writes no files, but repacks compressed-tensors' for its kernel."""
    path = "sglang/srt/layers/quantization/compressed_tensors/schemes/compressed_tensors_w4a8_fp8_moe.py"
    repacked = function_of("sglang", path, "_unpack_repack_int32_to_cutlass_int8")
    given = load_file(Path(__file__).with_name("ct_w4a8.safetensors"))
    tensors = {"weight": repacked(given["weight_packed"], 4), "weight_scale_inv": given["weight_scale"]}
    tensors["input_scale"] = torch.tensor([0.01], dtype=torch.bfloat16)
    save("sglang_w4afp8", "sglang", {"quant_method": "w4afp8"}, tensors, given["expected"])


def gpt_oss():
    """OpenAI's writer is not published, so the bytes are random, and transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 123, (N, K // 32), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks[None], scales[None])[0].T
    tensors = {"blocks": blocks, "scales": scales}
    save("gpt_oss", "transformers", transformers.Mxfp4Config().to_dict(), tensors, expected)


if __name__ == "__main__":
    for each in (compressed_tensors, modelopt, auto_round, gptqmodel, gpt_oss, fbgemm, sglang):
        if each.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            each()
