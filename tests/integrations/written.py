"""Tiny checkpoints in other tools' formats, each beside a float model with the same values.

`python -m tests.integrations.written FOLDER` writes those of the compiled tests, for kgen.prebuild.
"""

import json
import re
import sys
from itertools import product
from pathlib import Path
from zlib import crc32

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.layers import integers, normal

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 168}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "max_position_embeddings": 256}
MODELS = {
    "llama": {},
    "qwen2": {},  # whose q, k and v have biases
    "phi3": {"num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1},  # which stores layers joined
    "gemma": {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
    # Every expert is chosen, so that no rounding can change a token's route.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "num_key_value_heads": 2, "head_dim": 64},
}


def float_model(model_type, seed=0, **sizes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | HEADS | MODELS[model_type] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for index, (name, parameter) in enumerate(model.named_parameters()):
        values = normal(*parameter.shape, seed=100 * seed + index)
        parameter.data = 1 + values / 4 if "norm" in name else values / 16
    if config.tie_word_embeddings:  # or each token would be all but sure to follow itself
        model.lm_head.weight.data /= 4
    return model


def nibbles(codes):
    """Eight to a word, along the last dimension."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).contiguous().view(torch.int32)


def grouped(n, k, seed, order=None):
    scales = ((normal(n, k // 32, seed=seed).abs() + 1) / 256).half()
    groups = (torch.arange(k) if order is None else order) // 32
    return integers(0, 16, n, k, seed=seed), integers(6, 11, n, k // 32, seed=seed), scales, groups


def gptq(name, n, k, seed):
    """Past the first block it has act-order, which layers share only if they have one input."""
    input_name = re.sub(r"(q|k|v|gate|up)_proj", "", name)
    shuffled = torch.randperm(
        k, generator=torch.Generator().manual_seed(crc32(input_name.encode()) + seed // 100)
    )
    codes, zeros, scales, groups = grouped(n, k, seed, None if "layers.0." in name else shuffled)
    stored = {
        "qweight": nibbles(codes).T,
        "qzeros": nibbles(zeros.T - 1),
        "scales": scales.T,
        "g_idx": groups.int(),
    }
    return stored, (codes.float() - zeros[:, groups]) * scales[:, groups]


def awq(name, n, k, seed):
    codes, zeros, scales, groups = grouped(n, k, seed)
    order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    stored = {"qweight": nibbles(codes[order].T), "qzeros": nibbles(zeros[order].T), "scales": scales.T}
    return stored, (codes.float() - zeros[:, groups]) * scales[:, groups]


def compressed(name, n, k, seed):
    codes, _, scales, groups = grouped(n, k, seed)
    stored = {"weight_packed": nibbles(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    return stored, (codes.float() - 8) * scales[:, groups]


def fp8(name, n, k, seed):
    codes, scales = (
        normal(n, k, seed=seed).to(torch.float8_e4m3fn),
        (normal(n // 128, k // 128).abs() + 1) / 64,
    )
    values = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return {"weight": codes, "weight_scale_inv": scales.float()}, values


def e2m1(n, k, seed):
    """Codes two to a byte, and their values."""
    codes, sizes = integers(0, 16, n, k, seed=seed), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return nibbles(codes).view(torch.uint8), torch.cat([sizes, -sizes])[codes.int()]


def gpt_oss(name, n, k, seed):
    (pairs, values), exponents = e2m1(n, k, seed), integers(-8, -4, n, k // 32, seed=seed).int()
    stored = {"blocks": pairs.view(n, -1, 16), "scales": (exponents + 127).byte()}
    return stored, values * (2.0**exponents).repeat_interleave(32, 1)


def modelopt_nvfp4(name, n, k, seed):
    (pairs, values), scales = e2m1(n, k, seed), integers(1, 8, n, k // 16, seed=seed).float()
    stored = {
        "weight": pairs,
        "weight_scale": scales.to(torch.float8_e4m3fn),
        "input_scale": torch.tensor(0.01),
    }
    stored["weight_scale_2"] = torch.tensor(0.003 + seed % 3 / 1000)
    return stored, values * scales.repeat_interleave(16, 1) * stored["weight_scale_2"]


def modelopt_fp8(name, n, k, seed):
    """Each expert has its own input scale, and keys and values have scales for the cache."""
    codes, scale = normal(n, k, seed=seed).to(torch.float8_e4m3fn), torch.tensor(0.04 + seed % 3 / 100)
    input_scale = torch.tensor(0.05 + seed % 5 / 100 * ("experts" in name))
    stored = {"weight": codes, "weight_scale": scale, "input_scale": input_scale}
    stored |= {f"{each}_scale": torch.tensor(0.03) for each in "kv" if name.endswith(f"{each}_proj")}
    return stored, codes.float() * scale


def w4afp8(name, n, k, seed):
    if "experts" not in name:
        return fp8(name, n, k, seed)
    codes, scales = integers(-7, 8, n, k, seed=seed), (normal(n, k // 128, seed=seed).abs() + 1) / 256
    stored = {"weight": nibbles(codes & 15).view(torch.int8), "weight_scale_inv": scales}
    stored["input_scale"] = torch.tensor([0.05 + seed % 5 / 100])
    return stored, codes * scales.float().repeat_interleave(128, 1)


INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
CONFIGS = {
    gptq: {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 32,
        "desc_act": True,
        "sym": False,
        "lm_head": True,
        "dynamic": {r".*layers\.0\.": {"desc_act": False}},
    },
    awq: {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    compressed: {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": ["lm_head", "re:.*mlp.gate$", "model.layers.1.self_attn.k_proj"],
    },
    fp8: {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
MORE_CONFIGS = {
    gpt_oss: {"quant_method": "mxfp4"},
    modelopt_fp8: {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "*mlp.gate"]},
    modelopt_nvfp4: {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}},
    w4afp8: {"quant_method": "w4afp8"},
}
QUANTIZED = {gptq: r".*(_proj|lm_head)", compressed: r"(?!.*1\.self_attn\.k_proj).*_proj"}


@torch.no_grad()
def assert_scores(scores, model, tolerance=0.03):
    """`scores` holds each request's tokens, with the log-probabilities of all but the first."""
    errors, expected = [], []
    for tokens, logprobs in scores:
        tokens = torch.tensor(tokens)
        logits = model(tokens[None]).logits[0, :-1].double()
        expected.append(logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0])
        errors.append((torch.tensor(logprobs) - expected[-1]).abs().mean())
    assert max(errors) < tolerance < torch.cat(expected).std() / 4, errors


def write(folder, model_type, writer, seed=0):
    """Fills `folder`, and returns the float model."""
    float_model(model_type, seed).save_pretrained(folder)
    floats, stored = load_file(folder / "model.safetensors"), {}
    for index, (key, tensor) in enumerate(floats.items()):
        stored[key], name = tensor, key.removesuffix(".weight")
        if writer is gpt_oss and tensor.dim() == 3:
            owns, values = zip(
                *(writer(name, *each.T.shape, index + e) for e, each in enumerate(stored.pop(key)))
            )
            floats[key] = torch.stack(values).mT.contiguous()
            stored |= {f"{key}_{leaf}": torch.stack([own[leaf] for own in owns]) for leaf in owns[0]}
        elif writer is not gpt_oss and name != key and re.fullmatch(QUANTIZED.get(writer, r".*_proj"), name):
            own, floats[key] = writer(name, *stored.pop(key).shape, 100 * seed + index)
            stored |= {f"{name}.{leaf}": each.contiguous() for leaf, each in own.items()}
    save_file(floats, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager"
    )
    (folder / "model.safetensors").unlink()
    if writer is w4afp8:
        short = {"gate_proj.input": "w1.input", "up_proj.input": "w3.input", "down_proj.input": "w2.input"}
        stored = {re.sub("|".join(short), lambda found: short[found[0]], key): t for key, t in stored.items()}
    save_file(stored, folder / "model.safetensors")
    settings, config = (CONFIGS | MORE_CONFIGS)[writer], json.loads((folder / "config.json").read_text())
    if "quantization" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return model


if __name__ == "__main__":
    for model_type, writer in product(("llama", "qwen3_moe"), CONFIGS):
        write(Path(sys.argv[1], f"{model_type}-{writer.__name__}"), model_type, writer)
