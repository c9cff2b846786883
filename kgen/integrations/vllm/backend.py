"""Gives each of a vLLM model's layers its method."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Sequence
from typing import Any

from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from kgen.integrations.vllm.checkpoint import UNQUANTIZED, Checkpoint
from kgen.integrations.vllm.experts import KgenMoEMethod, are_in_floats, unsupported
from kgen.integrations.vllm.fusion import installed_pass
from kgen.integrations.vllm.linear import KgenHeadMethod, KgenLinearMethod
from kgen.integrations.vllm.options import Options, refusal
from kgen.integrations.vllm.startup import Startup

_log = logging.getLogger("kgen")

_WIDEST_ROUTER = 1024  # such layers stay in floats: they cost little, and a rounding would change routes
_METHODS = [
    (QuantizationConfig, "maybe_update_config"),
    (QuantizationConfig, "apply_vllm_mapper"),
    (QuantizationConfig, "get_checkpoint_weight_mapper"),
    (RoutedExperts, "_map_global_expert_id_to_local_expert_id"),
    (RoutedExperts, "expert_map"),
]
_MOE_ARGUMENTS = {"self", "layer", "x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input"}


def check_interfaces() -> None:
    """Those that importing this module does not check."""
    for owner, name in _METHODS:
        getattr(owner, name)
    # An argument that `KgenMoEMethod.apply` passed over could change what the layer should compute.
    if unknown := inspect.signature(FusedMoEMethodBase.apply).parameters.keys() - _MOE_ARGUMENTS:
        raise AttributeError(f"FusedMoEMethodBase.apply also takes {', '.join(sorted(unknown))}")


def prepare_compiler(quant_config: Any) -> None:
    """Does nothing unless vLLM is building a model with this config."""
    if (config := get_current_vllm_config_or_none()) and config.quant_config is quant_config:
        installed_pass(config)


class Backend:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, get_current_vllm_config()
        self._options = Options(checkpoint, self._config)
        self._startup = Startup(self._config, self._options.fuses)

    def method_for(self, quant_config: Any, layer: Any, prefix: str, names: Sequence[str]) -> Any:
        """None leaves the layer to vLLM."""
        place = self._checkpoint, self._options, self._startup, prefix
        if isinstance(layer, LinearBase):
            quantized = self._is_quantized(layer, prefix, names)
            return KgenLinearMethod(*place, names) if quantized else UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead) and self._is_quantized_head(prefix):
            return KgenHeadMethod(*place, names)
        if isinstance(layer, RoutedExperts) and self._serves_experts(layer, prefix):
            return KgenMoEMethod(*place, layer.moe_config)
        if isinstance(layer, Attention) and self._checkpoint.has_cache_scales:
            return BaseKVCacheMethod(quant_config)
        return None

    def _is_quantized(self, layer: Any, prefix: str, names: Sequence[str]) -> bool:
        checkpoint = self._checkpoint
        if checkpoint.is_quantized and checkpoint.has_headers:
            return not (checkpoint.is_in_floats(prefix) or all(map(checkpoint.is_in_floats, names)))
        return not (isinstance(layer, ReplicatedLinear) and layer.output_size <= _WIDEST_ROUTER)

    def _is_quantized_head(self, prefix: str) -> bool:
        if self._checkpoint.has_headers:
            return self._checkpoint.leaves_of(prefix) not in (None, UNQUANTIZED)
        return self._checkpoint.layout_of(prefix) is not None

    def _serves_experts(self, layer: Any, prefix: str) -> bool:
        checkpoint = self._checkpoint
        if checkpoint.is_quantized and are_in_floats(checkpoint, layer, prefix):
            return False
        what = unsupported(checkpoint, layer, prefix, self._config.lora_config)
        if what and checkpoint.is_quantized:
            raise refusal(f"experts with {what}, as {prefix} has")
        if what:
            _log.warning("kgen: %s stays in floats, since its experts have %s", prefix, what)
        return not what
