"""What vLLM's config asks of the backend, and the refusal of what it cannot serve."""

from __future__ import annotations

import os
from typing import Any

from vllm import envs

from kgen.checkpoints.settings import Settings
from kgen.common.environment import BATCH_INVARIANT
from kgen.errors import ArgumentError
from kgen.formats.spelling import parse_format
from kgen.integrations.vllm.checkpoint import Checkpoint

_DEFAULT_FORMAT = "w8a16"  # for a float model: it needs no calibration, and runs on every card


class Options:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self.dtype, self.is_dummy = config.model_config.dtype, config.load_config.load_format == "dummy"
        self._refuse_what_cannot_be_served(checkpoint, config)
        if envs.VLLM_BATCH_INVARIANT:  # before any layer is made, so that all of them and warmup follow it
            os.environ[BATCH_INVARIANT] = "1"
        own = Settings(config.additional_config, "--additional-config").inner("kgen")
        own.refuse_unknown(["format", "fuse"])
        self.fuses = own.get("fuse", bool, True)
        self.format = None  # that in which floats are quantized as they load
        if checkpoint.is_quantized:
            own.refuse("format", "the model is quantized already")
        else:
            self.format = parse_format(own.get("format", str, _DEFAULT_FORMAT))

    def _refuse_what_cannot_be_served(self, checkpoint: Checkpoint, config: Any) -> None:
        offload = config.offload_config
        asked = {
            "--offload-group-size: use --cpu-offload-gb": offload.prefetch.offload_group_size,
            "--cpu-offload-gb under VLLM_WEIGHT_OFFLOADING_DISABLE_UVA": (
                offload.uva.cpu_offload_gb and envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA
            ),
            "--load-format sharded_state": "sharded" in config.load_config.load_format,
            "--load-format dummy for a model that kgen saved": self.is_dummy and checkpoint.is_saved,
            "a model with no safetensors files": not (checkpoint.has_headers or self.is_dummy),
        }
        for what, is_asked in asked.items():
            if is_asked:
                raise refusal(what)


def refusal(what: str) -> ArgumentError:
    return ArgumentError(f"--quantization kgen does not support {what}")
