"""Between a PlainLayer and the tensors that kernels read. This layout may change with any release.

A row of codes is a run of blocks, and a block a run of 64-byte segments. A segment is cut into lanes as
wide as one tensor-core operand. Each lane holds one code from each of several fields, so that a shift and
a mask of the whole segment give a field: 64 bytes of operands for consecutive k.

A layer with a `g_idx` is stored with its columns sorted by group and padded. "columns" then gives each stored
column's k, or -1 for padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace

import torch

from kgen.formats import SEGMENT_BYTES, Format, Scheme, round_up, scheme_of
from kgen.plain import Coding, PlainLayer, code_dtype, in_groups, row_chunks
from kgen.scattered import positions

_GROUP_ROWS = 4  # a group's rows are padded to 16 bytes, for bulk copies


def pack(layer: PlainLayer) -> dict[str, torch.Tensor]:
    """Fresh tensors, which share nothing with the layer's."""
    if layer.g_idx is not None:
        return _pack_sorted(layer, layer.g_idx)
    scheme = scheme_of(layer.format)
    n, k = layer.codes.shape
    codes = torch.empty((n, scheme.row_bytes(k)), dtype=torch.uint8, device=layer.codes.device)
    for rows in row_chunks(n, k):
        codes[rows] = _pack_rows(scheme, layer.codes[rows].view(torch.uint8))
    if layer.zeros is not None:
        powers = _row_powers(layer.scales)
        groups = _pack_groups(layer.format, layer.scales / powers[:, None], layer.zeros)
        return {"codes": codes, "scales": powers, "groups": groups}
    small = {"scales": layer.scales, **(vars(layer.coding) if layer.coding else {})}
    if layer.input_scale is not None:
        small["input_scale"] = layer.input_scale
    return {"codes": codes} | {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in small.items()
    }


def unpack(format: Format, k: int, tensors: Mapping[str, torch.Tensor]) -> PlainLayer:
    """The layer may share memory with `tensors`."""
    if "columns" in tensors:
        return _unpack_sorted(format, k, tensors)
    scheme, packed = scheme_of(format), tensors["codes"]
    n = len(packed)
    codes = packed.new_empty((n, k))
    for rows in row_chunks(n, k):
        codes[rows] = _unpack_rows(scheme, packed[rows])[:, :k]
    codes = codes.view(code_dtype(format))
    if "groups" in tensors:
        scales, zeros = _unpack_groups(format, tensors["groups"][:, :n])
        return PlainLayer(format, codes, scales * tensors["scales"][:, None], zeros)
    if "codebooks" in tensors:
        coding = Coding(**{field.name: tensors[field.name] for field in fields(Coding)})
        return PlainLayer(format, codes, tensors["scales"], coding=coding)
    return PlainLayer(format, codes, tensors["scales"], input_scale=tensors.get("input_scale"))


def _pack_sorted(layer: PlainLayer, g_idx: torch.Tensor) -> dict[str, torch.Tensor]:
    places, width = positions(g_idx, layer.format.group_size)
    columns = g_idx.new_full((width,), -1)
    columns[places] = torch.arange(len(g_idx), dtype=g_idx.dtype, device=g_idx.device)
    codes = layer.codes.index_select(1, columns.clamp_min(0))  # padding meets a zero, so any code will do
    return pack(replace(layer, codes=codes, g_idx=None)) | {"columns": columns}


def _unpack_sorted(format: Format, k: int, tensors: Mapping[str, torch.Tensor]) -> PlainLayer:
    others = dict(tensors)
    columns = others.pop("columns")
    layer, places = unpack(format, len(columns), others), columns.argsort()[-k:]
    return replace(
        layer, codes=layer.codes.index_select(1, places), g_idx=(places // format.group_size).int()
    )


def _pack_rows(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    if scheme.decoder == "signed":
        codes = codes + (1 << (scheme.bits - 1))  # uint8 wraps, which undoes the two's complement
    blocks = in_groups(codes, scheme.block_k)
    if scheme.decoder == "bytes":
        return blocks.flatten(1)
    if scheme.decoder == "codebook":
        return (blocks[..., 0::2] | blocks[..., 1::2] << 4).flatten(1)

    lane_type, per_lane, segments = _lane_geometry(scheme)
    by_field = blocks.unflatten(-1, (scheme.fields, -1)).to(lane_type)
    lanes = by_field.new_zeros((*blocks.shape[:2], segments, by_field.shape[-1]))
    for slot in range(per_lane):
        lanes |= by_field[:, :, slot : segments * per_lane : per_lane] << slot * scheme.bits
    if scheme.fields > segments * per_lane:  # 3 bits: the last field takes the top bit of each segment
        for bit in range(segments):
            lanes[:, :, bit] |= (by_field[:, :, -1] >> bit & 1) << 15
    return lanes.view(torch.uint8).flatten(1)


def _unpack_rows(scheme: Scheme, packed: torch.Tensor) -> torch.Tensor:
    if scheme.decoder == "bytes":
        return packed
    if scheme.decoder == "codebook":
        return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1)

    lane_type, per_lane, segments = _lane_geometry(scheme)
    lanes = packed.view(len(packed), -1, segments, SEGMENT_BYTES).view(lane_type)
    by_field = packed.new_empty((*lanes.shape[:2], scheme.fields, lanes.shape[-1]))
    mask = (1 << scheme.bits) - 1
    for slot in range(per_lane):
        by_field[:, :, slot : segments * per_lane : per_lane] = lanes >> slot * scheme.bits & mask
    if scheme.fields > segments * per_lane:
        by_field[:, :, -1] = sum((lanes[:, :, bit] >> 15 & 1) << bit for bit in range(segments))
    codes = by_field.flatten(1)
    return codes - (1 << (scheme.bits - 1)) if scheme.decoder == "signed" else codes


def _lane_geometry(scheme: Scheme) -> tuple[torch.dtype, int, int]:
    """A lane's type, the whole codes in a lane, and the segments in a block."""
    lane_type = torch.uint8 if scheme.operand_bytes == 1 else torch.int16
    return lane_type, 8 * scheme.operand_bytes // scheme.bits, scheme.block_bytes // SEGMENT_BYTES


def _row_powers(scales: torch.Tensor) -> torch.Tensor:
    """The power of two that, divided out, brings each row's largest scale to between 2^13 and 2^14.

    Weights decoded to fp16 then stay in its range whatever their size. The division is always exact.
    """
    exponents = scales.view(torch.int32) >> 23 & 0xFF
    most_that_is_exact = (exponents.masked_fill(scales == 0, 0xFF).amin(1) - 1).clamp_(min=0)
    shifts = torch.minimum(exponents.amax(1) - (127 + 13), most_that_is_exact).clamp_(min=-64)
    return (shifts + 127 << 23).view(torch.float32)


def _pack_groups(format: Format, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    n, count = scales.shape
    scale_words, zero_words = scales.view(torch.int32).T, zeros.int().T
    if format.scale_bits == 16:
        words = scale_words | zero_words
    else:
        words = torch.stack((scale_words, zero_words), dim=-1)
    groups = words.new_zeros((count, round_up(n, _GROUP_ROWS), *words.shape[2:]))
    groups[:, :n] = words
    return groups


def _unpack_groups(format: Format, groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales, zeros = (groups & ~0xFF, groups & 0xFF) if format.scale_bits == 16 else groups.unbind(-1)
    return scales.T.contiguous().view(torch.float32), zeros.T.contiguous().to(torch.int16)
