"""The quantization method that vLLM is told of. Every vLLM process imports this, so it relies on little."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from kgen.errors import DependencyError

NAME = "kgen"
_ADDED_BY_VLLM = ("total_num_heads", "total_num_kv_heads")
_RENAMED_BY_VLLM = {"gpt_oss_mxfp4": "mxfp4"}  # each method's name in the files
# Some models join these without saying so.
_USUAL_JOINS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class KgenConfig(QuantizationConfig):
    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        """`settings` is the model's quantization_config. A float model has none."""
        super().__init__()
        try:
            from kgen.integrations.vllm.backend import check_interfaces
            from kgen.integrations.vllm.checkpoint import Checkpoint

            check_interfaces()
        except (ImportError, AttributeError) as error:
            raise DependencyError(
                f"--quantization {NAME} is written for vLLM 0.32 and 0.35, and the interfaces of "
                f"{vllm.__version__} differ: {error}"
            ) from error
        own = settings and {key: value for key, value in settings.items() if key not in _ADDED_BY_VLLM}
        if own and (method := _RENAMED_BY_VLLM.get(str(own.get("quant_method")))):
            own["quant_method"] = method
        self._checkpoint = Checkpoint(own)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> KgenConfig:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, stored: Any, user_quant: str | None, *_: Any, **__: Any
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def get_name(self) -> str:
        from kgen.integrations.vllm.backend import prepare_compiler

        prepare_compiler(self)  # vLLM's Transformers backend asks nothing else before it copies its passes
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # or vLLM would refuse a float model

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self._checkpoint.survey(model_name, revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._checkpoint.rename(hf_to_vllm_mapper.apply_list)

    def get_checkpoint_weight_mapper(self) -> Any:
        return self._checkpoint.mapper()  # vLLM's own would drop g_idx

    @cached_property
    def _backend(self) -> Any:
        from kgen.integrations.vllm.backend import Backend

        return Backend(self._checkpoint)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        parent, dot, leaf = prefix.rpartition(".")
        parts = (_USUAL_JOINS | self.packed_modules_mapping).get(leaf, [leaf])
        return self._backend.method_for(self, layer, prefix, [parent + dot + part for part in parts])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_backend"}
