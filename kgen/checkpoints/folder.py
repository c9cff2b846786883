"""Which of a model's files holds its quantization settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kgen.checkpoints.modelopt import is_modelopts
from kgen.common.jsonfile import read_object
from kgen.errors import ArgumentError

_GPTQ, _MODELOPT = "quantize_config.json", "hf_quant_config.json"


def settings_of_folder(own: Any, read: Callable[[str], Any]) -> tuple[Any, str]:
    """A model's settings, and their file. `own` are config.json's. `read` gives another file's, or None."""
    # Some of ModelOpt's releases list a mixed model's layers only in its own file.
    partial = isinstance(own, Mapping) and own.get("quant_algo") == "MIXED_PRECISION" and is_modelopts(own)
    if own and not (partial and "quantized_layers" not in own):
        return own, "config.json"
    if gptq := read(_GPTQ):
        return gptq, _GPTQ
    if (modelopt := read(_MODELOPT)) is None:
        return own, "config.json"
    if not is_modelopts(modelopt):
        raise ArgumentError(
            f"{_MODELOPT} must hold ModelOpt's settings, with a 'quant_algo'; got {modelopt!r:.60}"
        )
    inner = modelopt.get("quantization")
    if isinstance(inner, Mapping) and inner["quant_algo"] is None:  # it quantized only the key-value cache
        return own, "config.json"
    return modelopt, _MODELOPT


def read_if_there(folder: Path, name: str) -> Any:
    return read_object(folder / name) if (folder / name).exists() else None
