"""Cutting and joining layers without changing any value. What cannot be exact is refused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kgen.errors import ArgumentError
from kgen.formats import FP8_BLOCK, Format, as_format, ceil_div, scheme_of
from kgen.formats.grouping import fitting_format
from kgen.formats.plain import PlainWeight
from kgen.quant.regrouping import regrouped

_BY_ROW = ("zeros", "global_scale")
_SHARED = {"g_idx": "act-order", "input_scale": "static input scale", "levels": "table"}


def cut_rows(layer: PlainWeight, start: int, stop: int) -> PlainWeight:
    scales, kind = layer.scales[start:stop], layer.format.options.get("weight_scale")
    if kind == "block":
        scales = layer.scales[_blocks(start, stop)]
    elif kind == "tensor":
        scales = layer.scales
    parts = {name: part[start:stop] for name in _BY_ROW if (part := getattr(layer, name)) is not None}
    return replace(layer, codes=layer.codes[start:stop], scales=scales, **parts)


def cut_columns(layer: PlainWeight, start: int, stop: int) -> PlainWeight:
    format, k = layer.format, layer.codes.shape[1]
    if layer.coding and stop - start < k:
        raise ArgumentError(f"dim must not be K's for {format.scheme}, whose rotation mixes all of K")
    layer = replace(layer, codes=layer.codes[:, start:stop])
    if format.options.get("weight_scale") == "block":
        return replace(layer, scales=layer.scales[:, _blocks(start, stop)])
    if not format.options.get("group_size"):
        return layer

    if layer.g_idx is None:
        g_idx = torch.arange(start, stop, device=layer.codes.device) // format.group_size
    else:
        g_idx = layer.g_idx[start:stop]
    if stop - start < k:  # what is left of each group may fit smaller groups that repeat its scales
        format = fitting_format(format, g_idx.unique(return_counts=True)[1].tolist())
    return regrouped(replace(layer, format=format), g_idx)


def _blocks(start: int, stop: int) -> slice:
    blocks = slice(start // FP8_BLOCK, ceil_div(stop, FP8_BLOCK))
    if start % FP8_BLOCK and blocks.stop - blocks.start > 1:
        raise ArgumentError(
            f"start must be a multiple of {FP8_BLOCK}, the size of a scale block; got {start}"
        )
    return blocks


def join_rows(layers: Sequence[PlainWeight]) -> PlainWeight:
    first = layers[0]
    for index, layer in enumerate(layers):
        _check_joinable(f"weights[{index}]", layer, first, last=index == len(layers) - 1)
    format = first.format
    scales = [layer.scales for layer in layers]
    names = [name for name in _BY_ROW if getattr(first, name) is not None]
    parts: dict[str, Any] = {name: torch.cat([getattr(layer, name) for layer in layers]) for name in names}
    if scheme_of(format).zero_points:
        format = as_format(format, scale_bits=max(layer.format.scale_bits for layer in layers))
    if format.options.get("weight_scale") == "tensor":
        if all(torch.equal(scale, first.scales) for scale in scales):
            scales = scales[:1]
        else:
            format = as_format(format, weight_scale="row")
            scales = [layer.scales.expand(len(layer.codes)) for layer in layers]
    codes = torch.cat([layer.codes.view(torch.uint8) for layer in layers]).view(first.codes.dtype)
    return replace(first, format=format, codes=codes, scales=torch.cat(scales), **parts)


def widened(layer: PlainWeight) -> PlainWeight:
    """The same values with scales in their most general form, which layers that differ in that can share."""
    if layer.format.options.get("weight_scale") == "tensor":
        by_row = layer.scales.expand(len(layer.codes))
        return replace(layer, format=as_format(layer.format, weight_scale="row"), scales=by_row)
    return replace(layer, format=_widened(layer.format))


def _check_joinable(name: str, layer: PlainWeight, first: PlainWeight, *, last: bool) -> None:
    (n, k), device = layer.codes.shape, layer.codes.device
    if _widened(layer.format) != _widened(first.format):
        raise ArgumentError(f"{name} must be {first.format}, as weights[0] is; got {layer.format}")
    if k != first.codes.shape[1]:
        raise ArgumentError(f"{name} must have K = {first.codes.shape[1]}, as weights[0] has; got {k}")
    if device != first.codes.device:
        raise ArgumentError(f"{name} must be on {first.codes.device}, as weights[0] is; got {device}")
    if layer.format.options.get("weight_scale") == "block" and n % FP8_BLOCK and not last:
        raise ArgumentError(f"{name} must end on a scale block, with N a multiple of {FP8_BLOCK}; got {n}")
    for part, tensor in vars(layer.coding).items() if layer.coding else ():
        if not torch.equal(tensor, getattr(first.coding, part)):
            raise ArgumentError(f"{name} must have the same {part} as weights[0]; got different values")
    for part, meaning in _SHARED.items():
        own, wanted = getattr(layer, part), getattr(first, part)
        if own is not wanted and (own is None or wanted is None or not torch.equal(own, wanted)):
            raise ArgumentError(f"{name} must have the same {meaning} ({part}) as weights[0]; got another")


def _widened(format: Format) -> Format:
    return as_format(format, scale_bits=32) if scheme_of(format).zero_points else format
