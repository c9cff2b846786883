"""The usual arrangement of codes in a block.

A block is a run of 64-byte segments, and a segment is cut into lanes as wide as one tensor-core operand. Each
lane holds one code from each of several fields, so that a shift and a mask of the whole segment give a field:
64 bytes of operands for consecutive k. Where codes do not fill a lane, the spare bits at the top of each
segment's lanes are strung together, and hold the block's last fields.
"""

from __future__ import annotations

from collections.abc import Iterator

from kgen.common.lazy import torch

SEGMENT_BYTES = 64  # the unit of the fragment contract: see docs/architecture.md


def to_lanes(blocks: torch.Tensor, bits: int, lane_bytes: int) -> torch.Tensor:
    """uint8 [rows, blocks, codes] to each block's bytes."""
    lane_type, per_lane, segments, fields = _geometry(blocks.shape[-1], bits, lane_bytes)
    by_field = blocks.unflatten(-1, (fields, -1)).to(lane_type)
    lanes = by_field.new_zeros((*blocks.shape[:2], segments, by_field.shape[-1]))
    for slot in range(per_lane):
        lanes |= by_field[:, :, slot : segments * per_lane : per_lane] << slot * bits
    for field, bit, segment, place in _spare_bits(bits, per_lane, segments, fields):
        lanes[:, :, segment] |= (by_field[:, :, field] >> bit & 1) << place
    return lanes.view(torch.uint8)


def from_lanes(blocks: torch.Tensor, bits: int, lane_bytes: int) -> torch.Tensor:
    lane_type, per_lane, segments, fields = _geometry(blocks.shape[-1] * 8 // bits, bits, lane_bytes)
    lanes = blocks.unflatten(-1, (segments, SEGMENT_BYTES)).view(lane_type)
    by_field = blocks.new_zeros((*lanes.shape[:2], fields, lanes.shape[-1]))
    for slot in range(per_lane):
        by_field[:, :, slot : segments * per_lane : per_lane] = lanes >> slot * bits & (1 << bits) - 1
    for field, bit, segment, place in _spare_bits(bits, per_lane, segments, fields):
        by_field[:, :, field] |= (lanes[:, :, segment] >> place & 1).byte() << bit
    return by_field


def to_words(blocks: torch.Tensor, fields: int) -> torch.Tensor:
    """For decoders that make an 8-bit operand word with prmt: [rows, blocks, words, fields, 4 codes]."""
    return blocks.unflatten(-1, (fields, -1, 4)).transpose(-3, -2)


def from_words(words: torch.Tensor) -> torch.Tensor:
    """The inverse, as [rows, codes]."""
    return words.transpose(-3, -2).flatten(1)


def _geometry(block_k: int, bits: int, lane_bytes: int) -> tuple[torch.dtype, int, int, int]:
    """A lane's type, the whole codes in a lane, and the segments and the fields of a block."""
    segments, fields = block_k * bits // 8 // SEGMENT_BYTES, block_k * lane_bytes // SEGMENT_BYTES
    return torch.uint8 if lane_bytes == 1 else torch.int16, 8 * lane_bytes // bits, segments, fields


def _spare_bits(bits: int, per_lane: int, segments: int, fields: int) -> Iterator[tuple[int, int, int, int]]:
    """For each bit of the last fields: its field and place in the code, then its segment and place."""
    whole = segments * per_lane
    count = (fields - whole) * bits
    for index in range(count):
        segment, place = divmod(index, count // segments)
        yield whole + index // bits, index % bits, segment, per_lane * bits + place
