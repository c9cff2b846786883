"""Between a PlainWeight and the tensors that kernels read. This layout may change with any release.

A layer with a `g_idx` is stored with its columns sorted by group and padded. "columns" then gives each stored
column's k, or -1 for padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch

from kgen.formats import Format, scheme_of
from kgen.formats.plain import Coding, PlainWeight, code_dtype, row_chunks
from kgen.quant.regrouping import positions
from kgen.weight.packed_codes import pack_rows, unpack_rows
from kgen.weight.packed_groups import pack_groups, unpack_groups

_KEPT = ("input_scale", "levels")  # as they are


def pack(layer: PlainWeight) -> dict[str, torch.Tensor]:
    """Fresh tensors, which share nothing with the layer's."""
    if layer.g_idx is not None:
        return _pack_sorted(layer, layer.g_idx)
    scheme = scheme_of(layer.format)
    n, k = layer.codes.shape
    codes = torch.empty((n, scheme.row_bytes(k)), dtype=torch.uint8, device=layer.codes.device)
    for rows in row_chunks(n, k):
        codes[rows] = pack_rows(scheme, layer.codes[rows].view(torch.uint8))
    small = {name: tensor for name in _KEPT if (tensor := getattr(layer, name)) is not None}
    if not scheme.grouped:
        small = {"scales": layer.scales, **(vars(layer.coding) if layer.coding else {}), **small}
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in small.items()}
    return {"codes": codes, **(pack_groups(layer) if scheme.grouped else {}), **copies}


def unpack(format: Format, k: int, tensors: Mapping[str, torch.Tensor]) -> PlainWeight:
    """The layer may share memory with `tensors`."""
    if "columns" in tensors:
        return _unpack_sorted(format, k, tensors)
    scheme, packed = scheme_of(format), tensors["codes"]
    n = len(packed)
    codes = packed.new_empty((n, k))
    for rows in row_chunks(n, k):
        codes[rows] = unpack_rows(scheme, packed[rows])[:, :k]
    codes = codes.view(code_dtype(format))
    parts: dict[str, Any] = {name: tensors.get(name) for name in ("scales", *_KEPT)}
    if scheme.grouped:
        parts |= unpack_groups(format, k, tensors)
    if "codebooks" in tensors:
        parts["coding"] = Coding(**{field.name: tensors[field.name] for field in fields(Coding)})
    return PlainWeight(format, codes, **parts)


def _pack_sorted(layer: PlainWeight, g_idx: torch.Tensor) -> dict[str, torch.Tensor]:
    places, width = positions(g_idx, layer.format.group_size)
    columns = g_idx.new_full((width,), -1)
    columns[places] = torch.arange(len(g_idx), dtype=g_idx.dtype, device=g_idx.device)
    codes = layer.codes.index_select(1, columns.clamp_min(0))  # padding meets a zero, so any code will do
    return pack(replace(layer, codes=codes, g_idx=None)) | {"columns": columns}


def _unpack_sorted(format: Format, k: int, tensors: Mapping[str, torch.Tensor]) -> PlainWeight:
    others = dict(tensors)
    columns = others.pop("columns")
    layer, places = unpack(format, len(columns), others), columns.argsort()[-k:]
    return replace(
        layer, codes=layer.codes.index_select(1, places), g_idx=(places // format.group_size).int()
    )
