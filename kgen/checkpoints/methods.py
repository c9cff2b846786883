"""From a quantization_config to the module that reads its files. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from kgen.checkpoints.auto_round import AutoRound
from kgen.checkpoints.awq import Awq
from kgen.checkpoints.bitnet import Bitnet
from kgen.checkpoints.bitnet_gpu import BitnetGpu
from kgen.checkpoints.bitsandbytes import Bitsandbytes
from kgen.checkpoints.compressed_tensors import CompressedTensors
from kgen.checkpoints.fp8 import FbgemmFp8, Fp8
from kgen.checkpoints.gpt_oss import GptOss
from kgen.checkpoints.gptq import Gptq
from kgen.checkpoints.limits import check_values
from kgen.checkpoints.method import Method
from kgen.checkpoints.modelopt import is_modelopts, modelopt_method
from kgen.checkpoints.orbitquant import Orbitquant
from kgen.checkpoints.settings import Settings
from kgen.checkpoints.w4afp8 import W4afp8
from kgen.errors import ArgumentTypeError

_METHODS: dict[str, Callable[[Settings], Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "bitnet": Bitnet,
    "bitsandbytes": Bitsandbytes,
    "orbitquant": Orbitquant,
    "auto-round": AutoRound,
    "fbgemm_fp8": FbgemmFp8,
    "modelopt": modelopt_method,
    "mxfp4": GptOss,
    "w4afp8": W4afp8,
}


def method_of(config: object, source: str = "quantization_config") -> Method:
    """Takes a quantization_config, a whole config.json that holds one, or transformers' object for either."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise ArgumentTypeError(
            f"config must be a quantization_config, as a dict; got {type(config).__name__}"
        )
    check_values(config, source)
    if "quantization_config" in config:
        return method_of(config["quantization_config"], source)
    if not config:
        return BitnetGpu()
    if "quant_method" not in config and "desc_act" in config:  # an early AutoGPTQ's quantize_config.json
        config = {**config, "quant_method": "gptq"}
    if is_modelopts(config):
        config = {**config, "quant_method": "modelopt"}
    settings = Settings(config, source)
    return _METHODS[settings.choice("quant_method", list(_METHODS))](settings)
