"""Between a PlainWeight and the tensors that kernels read. This layout may change with any release.

A weight with a `g_idx` is stored with its columns sorted by group and padded. "columns" then gives each
stored column's k, or -1 for padding.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from kgen.common.tensors import row_chunks
from kgen.formats import WeightFormat
from kgen.quant.plain import PlainWeight
from kgen.quant.regrouping import positions


def pack(plain: PlainWeight) -> dict[str, torch.Tensor]:
    """Fresh tensors, which share nothing with `plain`'s."""
    if "g_idx" in plain.tensors:
        return _pack_sorted(plain, plain.tensors["g_idx"])
    weights, (n, k) = plain.weights, plain.codes.shape
    codes = plain.codes.new_empty((n, weights.row_bytes(k)), dtype=torch.uint8)
    for rows in row_chunks(n, k):
        codes[rows] = weights.pack_codes(plain.codes[rows].view(torch.uint8))
    parts = weights.pack_parts(weights.spread_parts(plain.part_tensors, n))
    return {"codes": codes} | {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in parts.items()
    }


def unpack(weights: WeightFormat, k: int, tensors: Mapping[str, torch.Tensor]) -> PlainWeight:
    """The result may share memory with `tensors`."""
    others = dict(tensors)
    if "columns" in others:
        return _unsorted(columns := others.pop("columns"), k, unpack(weights, len(columns), others))
    packed = others.pop("codes")
    codes = packed.new_empty((len(packed), k))
    for rows in row_chunks(len(packed), k):
        codes[rows] = weights.unpack_codes(packed[rows])[:, :k]
    return PlainWeight(
        weights, codes.view(getattr(torch, weights.code_dtype)), **weights.unpack_parts(others, k)
    )


def _pack_sorted(plain: PlainWeight, g_idx: torch.Tensor) -> dict[str, torch.Tensor]:
    places, width = positions(g_idx, plain.format.group_size)
    columns = g_idx.new_full((width,), -1)
    columns[places] = torch.arange(len(g_idx), dtype=g_idx.dtype, device=g_idx.device)
    codes = plain.codes.index_select(1, columns.clamp_min(0))  # padding meets a zero, so any code will do
    return pack(plain.replaced(codes=codes, g_idx=None)) | {"columns": columns}


def _unsorted(columns: torch.Tensor, k: int, plain: PlainWeight) -> PlainWeight:
    places = columns.argsort()[-k:]
    g_idx = (places // plain.format.group_size).int()
    return plain.replaced(codes=plain.codes.index_select(1, places), g_idx=g_idx)
