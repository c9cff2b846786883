"""Reads what `save_pretrained` wrote of a model on kgen's layers, as a Reader does other formats."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from kgen.checkpoints.reader import Loaded, Reader
from kgen.checkpoints.settings import Settings
from kgen.checkpoints.widening import for_its_card
from kgen.common.checks import FLOATS, checked_tensor
from kgen.errors import ArgumentError, naming_layer
from kgen.models.saving import SAVED_CONFIG
from kgen.nn import WEIGHT_PREFIX, under
from kgen.weight import Weight

NORM_EPS = "input_norm_eps"  # in the quantization_config that kgen saves


class SavedReader:
    scales_activations = True  # as the checkpoint that it came from may have

    def __init__(self, config: Mapping[str, Any], source: str) -> None:
        if config.get("version") != (known := SAVED_CONFIG["version"]):
            raise ArgumentError(
                f"{source} must be of version {known}; got {config.get('version')!r}: upgrade kgen"
            )
        settings = Settings(config, source)
        settings.refuse_unknown([*SAVED_CONFIG, NORM_EPS])
        self._eps = settings.get(NORM_EPS, float) if NORM_EPS in settings.values else None

    def load(
        self, name: str, tensors: Mapping[str, torch.Tensor], shape: Iterable[int], classes: Iterable[str]
    ) -> Loaded | None:
        if not (state := under(WEIGHT_PREFIX, tensors)):
            return None
        with naming_layer(name):
            w, norm = for_its_card(Weight.from_state_dict(state)), None
            if list(w.shape) != list(shape):
                raise ArgumentError(f"the weight must have shape {list(shape)}; got {list(w.shape)}")
            rest = {key: t for key, t in tensors.items() if not key.startswith(WEIGHT_PREFIX)}
            if self._eps is not None and (gains := rest.pop("rms_norm.weight", None)) is not None:
                norm = checked_tensor("rms_norm.weight", gains, FLOATS, w.shape[1:]), self._eps
            bias = checked_tensor("bias", rest.pop("bias"), FLOATS, w.shape[:-1]) if "bias" in rest else None
            if rest:
                raise ArgumentError(f"it has no place for {list(rest)}")
            return Loaded(w, bias, norm)

    def leaves_in_floats(
        self, name: str, tensors: Mapping[str, torch.Tensor], classes: Iterable[str]
    ) -> bool:
        return not under(WEIGHT_PREFIX, tensors)

    def expanded(self, *layer: Any) -> None:
        """Whatever kgen saved quantized, a kernel takes."""


def reader_of(settings: Mapping[str, Any], source: str) -> Reader | SavedReader:
    return (SavedReader if settings.get("quant_method") == "kgen" else Reader)(settings, source)
