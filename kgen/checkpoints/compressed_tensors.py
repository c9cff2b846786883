"""compressed-tensors files, from llm-compressor: packed integers, int8, FP8 and FP4."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kgen.checkpoints import known_settings
from kgen.checkpoints.method import Layout, Method
from kgen.checkpoints.settings import Settings, grouped_format
from kgen.common.sizes import MAX_K, MAX_N, ceil_div, checked_size
from kgen.errors import ArgumentError
from kgen.formats import Format, weight_format
from kgen.formats.activations.e4m3 import FP8_BLOCK

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight

_FIRST_DENSE_VERSION = (0, 18)  # before it, no 3-bit code crossed a word


@dataclass(frozen=True)
class IntegerLayout(Layout):
    packed: bool
    dense: bool | None  # what the writer's version implies, if the config gives it
    one_scale: bool
    group_size: int | None
    act_order: bool
    static: bool

    scales_in_model_type: ClassVar = True

    @property
    def reorders(self) -> bool:
        return self.act_order

    def weight(self, stored: Stored) -> Weight:
        middle = 1 << (self.format.bits - 1)
        if self.packed:
            n, k = stored.sizes("weight_shape", 2)
            n, k = checked_size("weight_shape[0]", n, 1, MAX_N), checked_size("weight_shape[1]", k, 1, MAX_K)
            words = stored.take("weight_packed", "int32", n, None)
            dense = self._is_dense(words.shape[1], k)
            codes = self._unpacked(stored, words, k, dense)
        else:
            codes, dense = stored.take("weight", "int8", None, None).byte() + middle, True
            n, k = codes.shape
        groups = ceil_div(k, self.group_size or k)
        if self.one_scale:
            scales = stored.scalar("weight_scale").expand(n, 1)
        else:
            scales = stored.take("weight_scale", "float", n, groups)
        zeros = self._zeros(stored, n, groups, dense)
        g_idx = stored.group_index("weight_g_idx", k, self.group_size, self.act_order)
        if not weight_format(self.format).activations.quantized:
            return stored.weight(self.format, codes, scales, zeros, g_idx=g_idx)
        signed = (codes - middle).char()
        return stored.weight(self.format, signed, scales, input_scale=_input_scale(stored, self.static))

    def _zeros(self, stored: Stored, n: int, groups: int, dense: bool) -> torch.Tensor | None:
        name, middle = "weight_zero_point", 1 << (self.format.bits - 1)
        symmetric = self.format.options.get("symmetric", True)
        if symmetric and name not in stored:
            return None
        if self.one_scale:
            zeros = stored.scalar(name, "int8").short().expand(n, 1) + middle
        elif stored.holds(name, "int8") or not self.packed:  # early writers did not pack them
            zeros = stored.take(name, "int8", n, groups).short() + middle
        else:
            words = stored.take(name, "int32", self._words(n, dense), groups)
            zeros = self._unpacked(stored, words.T, n, dense).T
        if symmetric and (zeros != middle).any():
            raise ArgumentError(f"{name} must be zero, since the config says that weights are symmetric")
        return zeros

    def _words(self, count: int, dense: bool) -> int:
        bits = self.format.bits
        return ceil_div(count * bits, 32) if dense else ceil_div(count, 32 // bits)

    def _is_dense(self, width: int, k: int) -> bool:
        """The row's length tells the two 3-bit packings apart, unless it is short."""
        fitting = [dense for dense in (True, False) if self._words(k, dense) == width]
        if not fitting:
            raise ArgumentError(
                f"weight_packed must have {self._words(k, True)} words a row for K = {k} at "
                f"{self.format.bits} bits; got {width}"
            )
        if len(fitting) == 1 or 32 % self.format.bits == 0:
            return fitting[0]
        if self.dense is None:
            raise ArgumentError(f"both 3-bit packings fit K = {k}, so the config must give its 'version'")
        return self.dense

    def _unpacked(self, stored: Stored, words: torch.Tensor, count: int, dense: bool) -> torch.Tensor:
        bits = self.format.bits
        if dense:
            return stored.fields(words, bits, count)
        return stored.fields(words.reshape(-1, 1), bits, 32 // bits).reshape(len(words), -1)[:, :count]


@dataclass(frozen=True)
class FloatLayout(Layout):
    static: bool

    def weight(self, stored: Stored) -> Weight:
        codes = stored.take("weight", "e4m3", None, None)
        if self.format.weight_scale == "tensor":
            scales = stored.scalar("weight_scale")
        elif self.format.weight_scale == "row":
            scales = stored.take("weight_scale", "float", len(codes), 1)
        else:
            scales = stored.take(
                "weight_scale", "float", *(ceil_div(size, FP8_BLOCK) for size in codes.shape)
            )
        return stored.weight(self.format, codes, scales, input_scale=_input_scale(stored, self.static))


@dataclass(frozen=True)
class Float4Layout(Layout):
    act_order: bool

    @property
    def reorders(self) -> bool:
        return self.act_order

    def weight(self, stored: Stored) -> Weight:
        pairs, size = stored.take("weight_packed", "uint8", None, None), self.format.group_size
        n, k = len(pairs), 2 * pairs.shape[1]
        has_global = "global_scale" in weight_format(self.format).parts(n, k)
        scales = stored.take("weight_scale", "e4m3" if has_global else "e8m0", n, ceil_div(k, size))
        global_scale = stored.scalar("weight_global_scale") if has_global else None
        if "input_global_scale" in stored:  # it sets the range of FP4 activations, and changes no value
            stored.scalar("input_global_scale")
        g_idx = stored.group_index("weight_g_idx", k, size, self.act_order)
        codes = stored.fields(pairs, 4, k)
        return stored.weight(self.format, codes, scales, g_idx=g_idx, global_scale=global_scale)


def _input_scale(stored: Stored, static: bool) -> torch.Tensor | None:
    if static and "input_zero_point" in stored and stored.scalar("input_zero_point", "int8").any():
        raise ArgumentError("input_zero_point must be zero, since the config says that inputs are symmetric")
    return stored.scalar("input_scale") if static else None


def _layout(group: Settings, whole: Settings) -> Layout:
    weights, inputs = group.inner("weights"), group.inner("input_activations")
    group.refuse_unknown(known_settings.COMPRESSED_GROUP)
    weights.refuse_unknown(known_settings.COMPRESSED_ARGUMENTS)
    inputs.refuse_unknown(known_settings.COMPRESSED_ARGUMENTS)
    holder = group if "format" in group.values else whole
    kind, bits = weights.choice("type", ["int", "float"], "int"), weights.get("num_bits", int)
    group.refuse("output_activations", "kgen does not quantize a layer's output")
    weights.refuse("dynamic", "weights need stored scales")
    if (kind, bits) == ("float", 4):  # whatever the file asks for, its activations stay 16-bit
        format = Format(holder.choice("format", ["mxfp4-pack-quantized", "nvfp4-pack-quantized"])[:5])
        weights.choice("group_size", [format.group_size])
        weights.choice("symmetric", [True], True)
        return Float4Layout(format, _scatters_groups(weights))
    static = bool(inputs.values) and _inputs_are_static(inputs, kind)
    if kind == "float":
        holder.choice("format", ["float-quantized", "naive-quantized"])
        return FloatLayout(_fp8_format(weights, inputs), static)

    packing = holder.choice("format", ["pack-quantized", "int-quantized", "naive-quantized"])
    strategy = weights.choice("strategy", ["channel", "tensor", "group"], _implied_strategy(weights))
    symmetric, group_size = weights.get("symmetric", bool, True), None
    if inputs.values:
        format = Format(f"w{weights.choice('num_bits', [2, 4, 8])}a8")
        if strategy == "group" or not symmetric:
            key = "strategy" if symmetric else "symmetric"
            raise weights.unsupported(key, "int8 activations need symmetric weights with a scale a row")
    else:
        bits = weights.choice("num_bits", [2, 3, 4, 8])
        format = Format(f"w{bits}a16", group_size=None, symmetric=symmetric)
        if strategy == "group":
            format, group_size = grouped_format(weights, bits, symmetric)
    version = re.match(r"(\d{1,9})\.(\d{1,9})", str(whole.values.get("version")))
    dense = (int(version[1]), int(version[2])) >= _FIRST_DENSE_VERSION if version else None
    act_order = bool(group_size) and _scatters_groups(weights)
    packed, one_scale = packing == "pack-quantized", strategy == "tensor"
    return IntegerLayout(format, packed, dense, one_scale, group_size, act_order, static)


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


def _fp8_format(weights: Settings, inputs: Settings) -> Format:
    weights.choice("num_bits", [8])
    weights.choice("symmetric", [True], True)
    if not inputs.values:
        raise ArgumentError(
            f"{inputs.path} is missing: FP8 weights with 16-bit activations are not supported"
        )
    strategy = weights.choice("strategy", ["tensor", "channel", "block"], _implied_strategy(weights))
    block = weights.values.get("block_structure")
    if strategy == "block" and block not in ([FP8_BLOCK] * 2, (FP8_BLOCK,) * 2, f"{FP8_BLOCK}x{FP8_BLOCK}"):
        raise weights.unsupported("block_structure", f"blocks must be {FP8_BLOCK} by {FP8_BLOCK}")
    by_block = inputs.get("strategy", str, _implied_strategy(inputs)).lower() == "group"
    weight_scale = "row" if strategy == "channel" else strategy
    return Format("fp8", weight_scale=weight_scale, activation_scale="block" if by_block else "token")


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
