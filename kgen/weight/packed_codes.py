"""Each decoder's inverse: between rows of codes, one to a byte, and the bytes that kernels read.

A row is a run of blocks, and a block a run of 64-byte segments. Most decoders cut a segment into lanes as
wide as one tensor-core operand. Each lane holds one code from each of several fields, so that a shift and
a mask of the whole segment give a field: 64 bytes of operands for consecutive k.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from kgen.formats import SEGMENT_BYTES, Scheme
from kgen.formats.plain import in_groups

Step = Callable[[Scheme, torch.Tensor], torch.Tensor]


def pack_rows(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    packer = _PACKERS[scheme.decoder]
    return packer.arrange(scheme, in_groups(packer.recode(scheme, codes), scheme.block_k)).flatten(1)


def unpack_rows(scheme: Scheme, packed: torch.Tensor) -> torch.Tensor:
    """The padding comes back too."""
    packer = _PACKERS[scheme.decoder]
    blocks = packed.view(len(packed), -1, scheme.block_bytes)
    return packer.restore(scheme, packer.separate(scheme, blocks).flatten(1))


def _as_they_are(scheme: Scheme, values: torch.Tensor) -> torch.Tensor:
    return values


def _to_nibbles(scheme: Scheme, blocks: torch.Tensor) -> torch.Tensor:
    return blocks[..., 0::2] | blocks[..., 1::2] << 4


def _from_nibbles(scheme: Scheme, blocks: torch.Tensor) -> torch.Tensor:
    return torch.stack((blocks & 15, blocks >> 4), dim=-1)


def _to_byte_a_field(scheme: Scheme, blocks: torch.Tensor) -> torch.Tensor:
    return _to_nibbles(scheme, blocks).unflatten(-1, (scheme.fields, -1)).mT


def _from_byte_a_field(scheme: Scheme, blocks: torch.Tensor) -> torch.Tensor:
    return _from_nibbles(scheme, blocks.unflatten(-1, (-1, scheme.fields)).mT)


def _to_lanes(scheme: Scheme, blocks: torch.Tensor) -> torch.Tensor:
    lane_type, per_lane, segments = _lane_geometry(scheme)
    by_field = blocks.unflatten(-1, (scheme.fields, -1)).to(lane_type)
    lanes = by_field.new_zeros((*blocks.shape[:2], segments, by_field.shape[-1]))
    for slot in range(per_lane):
        lanes |= by_field[:, :, slot : segments * per_lane : per_lane] << slot * scheme.bits
    if scheme.fields > segments * per_lane:  # 3 bits: the last field takes the top bit of each segment
        for bit in range(segments):
            lanes[:, :, bit] |= (by_field[:, :, -1] >> bit & 1) << 15
    return lanes.view(torch.uint8)


def _from_lanes(scheme: Scheme, blocks: torch.Tensor) -> torch.Tensor:
    lane_type, per_lane, segments = _lane_geometry(scheme)
    lanes = blocks.unflatten(-1, (segments, SEGMENT_BYTES)).view(lane_type)
    by_field = blocks.new_empty((*lanes.shape[:2], scheme.fields, lanes.shape[-1]))
    mask = (1 << scheme.bits) - 1
    for slot in range(per_lane):
        by_field[:, :, slot : segments * per_lane : per_lane] = lanes >> slot * scheme.bits & mask
    if scheme.fields > segments * per_lane:
        by_field[:, :, -1] = sum((lanes[:, :, bit] >> 15 & 1) << bit for bit in range(segments))
    return by_field


def _lane_geometry(scheme: Scheme) -> tuple[torch.dtype, int, int]:
    """A lane's type, the whole codes in a lane, and the segments in a block."""
    lane_type = torch.uint8 if scheme.operand_bytes == 1 else torch.int16
    return lane_type, 8 * scheme.operand_bytes // scheme.bits, scheme.block_bytes // SEGMENT_BYTES


def _biased(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    return codes + (1 << (scheme.bits - 1))  # uint8 wraps, which undoes the two's complement


def _unbiased(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    return codes - (1 << (scheme.bits - 1))


def _sign_last(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    return (codes & 7) << 1 | codes >> 3


def _sign_first(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    return (codes & 1) << 3 | codes >> 1


class _Packer(NamedTuple):
    arrange: Step  # [rows, blocks, codes] to each block's bytes
    separate: Step
    recode: Step = _as_they_are  # each code to the bits that stand for it
    restore: Step = _as_they_are


_PACKERS = {
    "bytes": _Packer(_as_they_are, _as_they_are),
    "codebook": _Packer(_to_nibbles, _from_nibbles),
    "table": _Packer(_to_byte_a_field, _from_byte_a_field),
    "unsigned": _Packer(_to_lanes, _from_lanes),
    "signed": _Packer(_to_lanes, _from_lanes, _biased, _unbiased),
    "e2m1": _Packer(_to_lanes, _from_lanes, _sign_last, _sign_first),
}
