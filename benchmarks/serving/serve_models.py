"""The models that serve_bench.py times, and the engines that can run each."""

from __future__ import annotations

from typing import Any, NamedTuple

Fields = dict[str, Any]


class Engine(NamedTuple):
    arguments: Fields  # LLM's
    disabled_kernels: str = ""


class Model(NamedTuple):
    config: Fields
    engines: dict[str, Engine]
    invariant_engines: dict[str, Engine]  # under VLLM_BATCH_INVARIANT

    def engines_for(self, batch_invariant: bool) -> dict[str, Engine]:
        return self.invariant_engines if batch_invariant else self.engines


_COMMON = {
    "dtype": "bfloat16", "hidden_act": "silu", "head_dim": 128, "num_attention_heads": 32,
    "max_position_embeddings": 8192,
}  # fmt: skip
_LLAMA_3_8B = _COMMON | {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    "rope_theta": 500000.0,
}  # fmt: skip
_QWEN3_30B_A3B = _COMMON | {
    "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 2048,
    "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4, "vocab_size": 151936,
    "rope_theta": 1000000.0, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}  # fmt: skip
_GPTQ = {
    "quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False,
    "dynamic": {r"-:.*\.gate$": {}},  # routers stay in floats
}  # fmt: skip
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

_KGEN = {"kgen": Engine({"quantization": "kgen"})}
_GPTQ_ENGINES = _KGEN | {
    "humming": Engine({"moe_backend": "humming"}, "MacheteLinearKernel,MarlinLinearKernel"),
    "machete": Engine({}),  # vLLM's default, whose experts are Humming's
    "marlin": Engine({}, "MacheteLinearKernel,HummingLinearKernel"),
}
# By default vLLM then dequantizes each weight for every call, whichever kernels are enabled.
_INVARIANT_GPTQ = _KGEN | {"dequantize": Engine({}), "humming": Engine({"quantization": "humming"})}
_FP8_ENGINES = _KGEN | {
    "cutlass": Engine({}),
    "triton": Engine({"linear_backend": "triton"}),
    "humming": Engine({"linear_backend": "humming"}),
}

MODELS = {
    "llama-gptq": Model(_LLAMA_3_8B | {"quantization_config": _GPTQ}, _GPTQ_ENGINES, _INVARIANT_GPTQ),
    "qwen3-gptq": Model(_QWEN3_30B_A3B | {"quantization_config": _GPTQ}, _GPTQ_ENGINES, _INVARIANT_GPTQ),
    "llama-fp8": Model(_LLAMA_3_8B | {"quantization_config": _BLOCK_FP8}, _FP8_ENGINES, _FP8_ENGINES),
}
