"""Scales that change along a weight row, as kernels read them.

"groups" holds the `Group` structs of templates/scales as [groups, N]. "scales" holds a factor for each row.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from kgen.formats import Format, ceil_div, group_count, round_up, scheme_of
from kgen.formats.microscales import from_bytes, to_bytes
from kgen.formats.plain import PlainWeight, in_groups

_GROUP_ROWS = 4  # a group's rows are padded to 16 bytes, for bulk copies
_TOP_EXPONENT = 254

Tensors = dict[str, torch.Tensor]


def pack_groups(layer: PlainWeight) -> Tensors:
    words, rest = (_pack_micro if scheme_of(layer.format).scale_rule == "micro" else _pack_floats)(layer)
    n, count, *more = words.shape
    groups = words.new_zeros((count, round_up(n, _GROUP_ROWS), *more))
    groups[:, :n] = words.transpose(0, 1)
    return {"groups": groups, **rest}


def unpack_groups(format: Format, k: int, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Fields of a PlainWeight."""
    factors = tensors["scales"][:, None]
    words = tensors["groups"][:, : len(factors)].transpose(0, 1).clone(memory_format=torch.contiguous_format)
    if scheme_of(format).scale_rule == "micro":
        return _unpack_micro(format, k, words, factors, tensors.get("global_scale"))
    if not scheme_of(format).zero_points:
        return {"scales": words.view(torch.float32) * factors}
    scales, zeros = (words & ~0xFF, words & 0xFF) if format.scale_bits == 16 else words.unbind(-1)
    return {"scales": scales.view(torch.float32) * factors, "zeros": zeros.to(torch.int16)}


def _pack_floats(layer: PlainWeight) -> tuple[torch.Tensor, Tensors]:
    powers = _row_powers(layer.scales)
    words = (layer.scales / powers[:, None]).view(torch.int32)
    if layer.zeros is not None:
        zeros = layer.zeros.int()
        words = words | zeros if layer.format.scale_bits == 16 else torch.stack((words, zeros), dim=-1)
    return words, {"scales": powers}


def _row_powers(scales: torch.Tensor) -> torch.Tensor:
    """The power of two that, divided out, brings each row's largest scale to between 2^13 and 2^14.

    Weights decoded to fp16 then stay in its range whatever their size. The division is always exact.
    """
    exponents = scales.view(torch.int32) >> 23 & 0xFF
    most_that_is_exact = (exponents.masked_fill(scales == 0, 0xFF).amin(1) - 1).clamp_(min=0)
    shifts = torch.minimum(exponents.amax(1) - (127 + 13), most_that_is_exact).clamp_(min=-64)
    return (shifts + 127 << 23).view(torch.float32)


def _pack_micro(layer: PlainWeight) -> tuple[torch.Tensor, Tensors]:
    format, scheme = layer.format, scheme_of(layer.format)
    stored = to_bytes(format, layer.scales)
    if layer.global_scale is None:
        stored = stored + (_TOP_EXPONENT - stored.amax(1, keepdim=True))
        rest = {"scales": layer.scales.amax(1)}
    else:
        rest = {"scales": layer.global_scale.reciprocal(), "global_scale": layer.global_scale.clone()}
    by_field = in_groups(stored, scheme.block_k // format.group_size).unflatten(-1, (scheme.fields, -1))
    return by_field.mT.flatten().contiguous().view(torch.int32).view(*by_field.shape[:2], -1), rest


def _unpack_micro(
    format: Format, k: int, words: torch.Tensor, factors: torch.Tensor, global_scale: torch.Tensor | None
) -> dict[str, Any]:
    scheme = scheme_of(format)
    by_half = (
        words.flatten().view(torch.uint8).view(len(words), ceil_div(k, scheme.block_k), -1, scheme.fields)
    )
    stored = by_half.mT.flatten(1)[:, : group_count(format, k)]
    if global_scale is None:
        stored = stored - (_TOP_EXPONENT - to_bytes(format, factors))
    return {"scales": from_bytes(format, stored), "global_scale": global_scale}
