"""wNa8: signed integers with a scale for each row, against int8 tokens. Their products are exact."""

from __future__ import annotations

from dataclasses import dataclass

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.tensors import TINY, in_groups
from kgen.formats.activations.base import ActivationFormat
from kgen.formats.activations.int8 import Int8Activations
from kgen.formats.parts import Tensors
from kgen.formats.weights.base import StoredAsOperands, WeightFormat
from kgen.formats.weights.grouped import group_means

# Groups and zero points are served by the classes in signed_groups.
NARROW_OPTIONS = {"group_size": (None, 128, 64), "symmetric": (True, False), "scale_bits": (16, 32)}

_TERNARY_THRESHOLD = 0.75  # of the mean magnitude: about the least error for normal weights


@dataclass(frozen=True)
class SignedFormat(WeightFormat):
    code_dtype = "int8"
    decoder = "formats/decoders/signed.cuh"
    decode_instructions = 2.5

    @cached_property
    def activations(self) -> ActivationFormat:
        return Int8Activations()

    @property
    def _middle(self) -> int:
        return 1 << (self.bits - 1)

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        scales = (rows.abs().amax(1) / (self._middle - 1)).clamp_min(TINY)
        return {"codes": (rows / scales[:, None]).round_(), "scales": scales}

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return super().pack_codes(codes + self._middle)  # uint8 wraps, undoing two's complement

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        return super().unpack_codes(packed) - self._middle


class W2A8(SignedFormat):
    name, bits = "w2a8", 2
    options = NARROW_OPTIONS

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        sizes = rows.abs()
        kept = sizes > _TERNARY_THRESHOLD * sizes.mean(1, keepdim=True)
        return {"codes": rows.sign() * kept, "scales": _mean_of(sizes, kept)}


class W4A8(SignedFormat):
    name, bits = "w4a8", 4
    options = NARROW_OPTIONS


class W8A8(StoredAsOperands, SignedFormat):
    name = "w8a8"


def ternary_scales(rows: torch.Tensor, size: int) -> torch.Tensor:
    """For each group."""
    sizes = in_groups(rows.abs(), size)
    return _mean_of(sizes, sizes > _TERNARY_THRESHOLD * group_means(rows.abs(), size)[..., None])


def _mean_of(sizes: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """The least-squares scale, which unlike the mean magnitude keeps a ternary weight as it is."""
    return ((sizes * kept).sum(-1, dtype=torch.float64) / kept.sum(-1).clamp_min(1)).float()
