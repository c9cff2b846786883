"""The usual arrangement of codes in a block.

A block is a run of 64-byte segments, and a segment is cut into lanes as wide as one tensor-core operand. Each
lane holds one code from each of several fields, so that a shift and a mask of the whole segment give a field:
64 bytes of operands for consecutive k.
"""

from __future__ import annotations

from kgen.common.lazy import torch
from kgen.errors import ArgumentError

SEGMENT_BYTES = 64  # the unit of the fragment contract: see docs/architecture.md


def to_lanes(blocks: torch.Tensor, bits: int, lane_bytes: int) -> torch.Tensor:
    """uint8 [rows, blocks, codes] to each block's bytes."""
    lane_type, per_lane, segments, fields = _geometry(blocks.shape[-1], bits, lane_bytes)
    by_field = blocks.unflatten(-1, (fields, -1)).to(lane_type)
    lanes = by_field.new_zeros((*blocks.shape[:2], segments, by_field.shape[-1]))
    for slot in range(per_lane):
        lanes |= by_field[:, :, slot : segments * per_lane : per_lane] << slot * bits
    if fields > segments * per_lane:  # the last field takes the top bit of each segment
        for bit in range(segments):
            lanes[:, :, bit] |= (by_field[:, :, -1] >> bit & 1) << 15
    return lanes.view(torch.uint8)


def from_lanes(blocks: torch.Tensor, bits: int, lane_bytes: int) -> torch.Tensor:
    lane_type, per_lane, segments, fields = _geometry(blocks.shape[-1] * 8 // bits, bits, lane_bytes)
    lanes = blocks.unflatten(-1, (segments, SEGMENT_BYTES)).view(lane_type)
    by_field = blocks.new_empty((*lanes.shape[:2], fields, lanes.shape[-1]))
    for slot in range(per_lane):
        by_field[:, :, slot : segments * per_lane : per_lane] = lanes >> slot * bits & (1 << bits) - 1
    if fields > segments * per_lane:
        by_field[:, :, -1] = sum((lanes[:, :, bit] >> 15 & 1) << bit for bit in range(segments))
    return by_field


def _geometry(block_k: int, bits: int, lane_bytes: int) -> tuple[torch.dtype, int, int, int]:
    """A lane's type, the whole codes in a lane, and the segments and the fields of a block."""
    per_lane, spare = divmod(8 * lane_bytes, bits)
    segments, fields = block_k * bits // 8 // SEGMENT_BYTES, block_k * lane_bytes // SEGMENT_BYTES
    if spare and (lane_bytes, spare, segments) != (2, 1, bits):
        raise ArgumentError(f"codes of {bits} bits do not fill lanes of {8 * lane_bytes}: they need a packer")
    return torch.uint8 if lane_bytes == 1 else torch.int16, per_lane, segments, fields
