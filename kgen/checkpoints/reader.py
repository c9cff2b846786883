"""Reads a checkpoint's layers into Weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kgen.checkpoints.method import Layout
from kgen.checkpoints.methods import method_of
from kgen.checkpoints.stored import Stored
from kgen.checkpoints.widening import for_its_card
from kgen.errors import ArgumentError, ArgumentTypeError, naming_layer
from kgen.weight import Weight

_LINEAR = ("Linear",)
_NORM = "rms_norm.weight"


class Loaded(NamedTuple):
    weight: Weight
    bias: torch.Tensor | None  # to be added to the product as it is
    norm: tuple[torch.Tensor, float] | None  # weight and epsilon of an RMS norm to apply to the input


class Reader:
    """One model's config. `classes` are the names of a module's class and of its bases."""

    def __init__(self, config: object, source: str = "quantization_config") -> None:
        self._method = method_of(config, source)

    def load(
        self,
        name: str,
        tensors: Mapping[str, torch.Tensor],
        shape: Sequence[int] | None = None,
        classes: Sequence[str] = _LINEAR,
    ) -> Loaded | None:
        """The layer, on its tensors' device, or None if it is rightly an ordinary float layer."""
        with naming_layer(name):
            stored = Stored(tensors, shape)
            layout = self._layout(name, stored, classes)
            if stored.unquantized and not self._must_be_quantized(layout):
                return None
            if layout is None:
                raise ArgumentError(
                    f"the config leaves it unquantized, so it must be a float weight; got {list(tensors)}"
                )
            weight, norm = for_its_card(layout.weight(stored)), None
            bias = stored.take("bias", "float", weight.shape[0]) if "bias" in stored else None
            if bias is not None and (scale := layout.bias_scale(stored)) is not None:
                bias = bias.float() * scale.float()
            if layout.norm_eps is not None:
                norm = stored.take(_NORM, "float", weight.shape[1]), layout.norm_eps
            stored.check_all_taken()
            return Loaded(weight, bias, norm)

    def layout(self, name: str) -> Layout | None:
        """How the config says that a linear layer is stored. None if it leaves it in floats."""
        return self._method.layout(name, _LINEAR)

    def leaves_in_floats(
        self, name: str, tensors: Mapping[str, torch.Tensor], classes: Sequence[str]
    ) -> bool:
        """Whether `load` would give None. The tensors' values are not read."""
        with naming_layer(name):
            return Stored(tensors).unquantized and not self._must_be_quantized(
                self._method.layout(name, classes)
            )

    def expanded(
        self, name: str, tensors: Mapping[str, torch.Tensor], shape: Sequence[int], classes: Sequence[str]
    ) -> tuple[torch.Tensor, torch.Tensor | None] | None:
        """The layer's values as floats, and its bias, if no format of kgen's can hold them."""
        with naming_layer(name):
            stored = Stored(tensors, shape)
            layout = self._layout(name, stored, classes)
            if stored.unquantized or layout is None or layout.holds(shape[-1]):
                return None
            floats = layout.floats(stored)
            bias = stored.take("bias", "float", len(floats)) if "bias" in stored else None
            stored.check_all_taken()
            return floats, bias

    @property
    def scales_activations(self) -> bool:
        return self._method.scales_activations

    def _layout(self, name: str, stored: Stored, classes: Sequence[str]) -> Layout | None:
        return self._method.layout_shown_by(stored) or self._method.layout(name, classes)

    def _must_be_quantized(self, layout: Layout | None) -> bool:
        return layout is not None and (layout.reads_floats or self._method.lists_every_float_layer)


def from_checkpoint(
    tensors: Mapping[str, torch.Tensor],
    config: Any,
    *,
    name: str | None = None,
    shape: Sequence[int] | None = None,
) -> Weight:
    """One layer's stored tensors, with their prefix removed, as a Weight on their device.

    `config` is the model's `quantization_config`. `name` is the layer's, which errors quote, and which a
    config with per-layer settings needs. `shape` is the (N, K) to expect. A `bias` is left to the caller.
    """
    if not isinstance(name, str | None):
        raise ArgumentTypeError(f"name must be a string; got {name!r}")
    with naming_layer(name):
        method, stored = method_of(config), Stored(tensors, shape)
        if name is None and len(set(method.layouts)) > 1:
            raise ArgumentError("the config differs from layer to layer: pass the layer's name as name=")
        listed = method.layouts[0] if name is None else method.layout(name, _LINEAR)
        layout = method.layout_shown_by(stored) or listed
        if layout is None:
            raise ArgumentError("the config leaves it unquantized")
        weight = for_its_card(layout.weight(stored))
        # A Weight cannot carry these two, and a caller who did not know of them would get wrong results.
        if _NORM in stored:
            raise ArgumentError(f"a Weight has no place for {_NORM}: leave it out, and apply that norm to x")
        if "bias" in stored:
            stored.take("bias", "float", *weight.shape[:-1])
            if layout.bias_scale(stored) is not None:
                raise ArgumentError(
                    "this file's bias needs multiplying by weight_scale: do so, and leave it out"
                )
        stored.check_all_taken()
        return weight
