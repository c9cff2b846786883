"""compressed-tensors' settings, from llm-compressor: which layers are integers, FP8 or FP4."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import ClassVar

from kgen.checkpoints import known_settings
from kgen.checkpoints.compressed_integers import IntegerLayout
from kgen.checkpoints.fp8 import Fp8Layout
from kgen.checkpoints.method import Layout, Method
from kgen.checkpoints.microscaled import MicroscaledLayout
from kgen.checkpoints.settings import Settings, against_tokens, grouped_format
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.activations.e4m3 import FP8_BLOCK

_FIRST_DENSE_VERSION = (0, 18)  # before it, no code crossed a word


def _layout(group: Settings, whole: Settings) -> Layout:
    weights, inputs = group.inner("weights"), group.inner("input_activations")
    group.refuse_unknown(known_settings.COMPRESSED_GROUP)
    weights.refuse_unknown(known_settings.COMPRESSED_ARGUMENTS)
    inputs.refuse_unknown(known_settings.COMPRESSED_ARGUMENTS)
    holder = group if "format" in group.values else whole
    group.refuse("output_activations", "kgen does not quantize a layer's output")
    weights.refuse("dynamic", "weights need stored scales")
    if weights.choice("type", ["int", "float"], "int") == "int":
        packing = holder.choice("format", ["pack-quantized", "int-quantized", "naive-quantized"])
        return _integer_layout(weights, inputs, packing == "pack-quantized", whole.values.get("version"))
    weights.choice("symmetric", [True], True)
    if weights.choice("num_bits", [4, 8]) == 4:
        packing = holder.choice("format", ["mxfp4-pack-quantized", "nvfp4-pack-quantized"])
        return _microscaled_layout(packing[:5], weights, inputs)
    packing = holder.choice("format", ["float-quantized", "naive-quantized", "mxfp8-quantized"])
    if packing == "mxfp8-quantized":
        return _microscaled_layout("mxfp8", weights, inputs)
    return _fp8_layout(weights, inputs)


def _integer_layout(weights: Settings, inputs: Settings, packed: bool, version: object) -> Layout:
    bits, symmetric = weights.choice("num_bits", range(2, 9)), weights.get("symmetric", bool, True)
    strategy = weights.choice("strategy", ["channel", "tensor", "group"], _implied_strategy(weights))
    format, group_size = Format(f"w{bits}a16", group_size=None, symmetric=symmetric), None
    if strategy == "group":
        format, group_size = grouped_format(weights, bits, symmetric)
    act_order, static = bool(group_size) and _scatters_groups(weights), False
    if inputs.values:
        static = _inputs_are_static(inputs, kind := inputs.choice("type", ["int", "float"], "int"))
        format = format if act_order else against_tokens(format, kind)  # only floats can be gathered
    numbers = re.match(r"(\d{1,9})\.(\d{1,9})", str(version))
    dense = (int(numbers[1]), int(numbers[2])) >= _FIRST_DENSE_VERSION if numbers else None
    return IntegerLayout(format, packed, dense, strategy == "tensor", group_size, act_order, static)


def _microscaled_layout(scheme: str, weights: Settings, inputs: Settings) -> Layout:
    """Tokens stay 16-bit where the file gives them a microscaled type."""
    format, act_order = Format(scheme), _scatters_groups(weights)
    size = weights.choice("group_size", [format.group_size])
    fp8 = inputs.values.get("num_bits") == 8 and str(inputs.values.get("type")).lower() == "float"
    fp8 = fp8 and inputs.values.get("group_size") != size
    if fp8 and scheme == "mxfp4" and not act_order:
        format = Format(scheme, activations="fp8")
    codes_name = "weight" if scheme == "mxfp8" else "weight_packed"
    return MicroscaledLayout(format, codes_name, fp8 and _inputs_are_static(inputs, "float"), act_order)


def _fp8_layout(weights: Settings, inputs: Settings) -> Layout:
    strategy = weights.choice("strategy", ["tensor", "channel", "block"], _implied_strategy(weights))
    block = weights.values.get("block_structure")
    if strategy == "block" and block not in ([FP8_BLOCK] * 2, (FP8_BLOCK,) * 2, f"{FP8_BLOCK}x{FP8_BLOCK}"):
        raise weights.unsupported("block_structure", f"blocks must be {FP8_BLOCK} by {FP8_BLOCK}")
    weight_scale = "row" if strategy == "channel" else strategy
    if not inputs.values:
        return Fp8Layout(Format("fp8a16", weight_scale=weight_scale))
    static = _inputs_are_static(inputs, "float")
    by_block = inputs.get("strategy", str, _implied_strategy(inputs)).lower() == "group"
    format = Format("fp8", weight_scale=weight_scale, activation_scale="block" if by_block else "token")
    return Fp8Layout(format, static)


def _implied_strategy(settings: Settings) -> str:
    size = settings.get("group_size", int, 0)
    return "group" if size > 0 else "channel" if size else "tensor"


def _scatters_groups(weights: Settings) -> bool:
    if isinstance(order := weights.values.get("actorder", False), bool):
        return order
    return weights.choice("actorder", ["weight", "static", "group", "dynamic"]) in ("group", "dynamic")


def _inputs_are_static(inputs: Settings, kind: str) -> bool:
    inputs.choice("num_bits", [8])
    if inputs.get("type", str, "int").lower() != kind:
        raise inputs.unsupported("type", f"the weights are {kind}")
    if not inputs.get("symmetric", bool, True):
        raise inputs.unsupported("symmetric", "kgen's activations have no zero point")
    static = not inputs.get("dynamic", bool, False)
    known = ["tensor"] if static else ["token", "tensor"] if kind == "int" else ["token", "tensor", "group"]
    if inputs.choice("strategy", known, _implied_strategy(inputs)) == "group":
        inputs.choice("group_size", [FP8_BLOCK])
    return static


class _Targets:
    def __init__(self, settings: Settings, key: str) -> None:
        self._names = set(settings.names(key))
        self._patterns = [settings.pattern(name[3:]) for name in self._names if name.startswith("re:")]

    def closeness(self, name: str, classes: Sequence[str]) -> int:
        """A layer's own name outranks a pattern, and that its class. 0 is no match."""
        if name in self._names:
            return 3
        if any(pattern.match(name) for pattern in self._patterns):
            return 2
        return int(any(each in self._names for each in classes))


class CompressedTensors(Method):
    lists_every_float_layer: ClassVar = True

    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown(known_settings.COMPRESSED_TENSORS)
        settings.refuse("transform_config", "kgen would leave its rotations out")
        settings.inner("sparsity_config").choice("format", ["dense"], "dense")
        listed = settings.inner("config_groups")
        groups = [group for group in map(listed.inner, listed.values) if "weights" in group.values]
        if not groups:
            raise ArgumentError(f"{listed.path} must hold a group with 'weights'; got none")
        self.layouts = [_layout(group, settings) for group in groups]
        self._targets = [_Targets(group, "targets") for group in groups]
        self._ignored = _Targets(settings, "ignore")

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        ranks = [targets.closeness(name, classes) for targets in self._targets]
        if self._ignored.closeness(name, classes) or not max(ranks):
            return None
        closest = {layout for layout, rank in zip(self.layouts, ranks) if rank == max(ranks)}
        if len(closest) > 1:
            raise ArgumentError("several config_groups target it equally, with different settings")
        return closest.pop()
