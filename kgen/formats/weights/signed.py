"""wNa8: signed integers with a scale for each row, against int8 tokens. Their products are exact."""

from __future__ import annotations

from dataclasses import dataclass

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.tensors import TINY
from kgen.formats.activations.base import ActivationFormat
from kgen.formats.activations.int8 import Int8Activations
from kgen.formats.parts import Tensors
from kgen.formats.weights.base import StoredAsOperands, WeightFormat

_TERNARY_THRESHOLD = 0.75  # of a row's mean magnitude: about the least error for normal weights


@dataclass(frozen=True)
class SignedFormat(WeightFormat):
    code_dtype = "int8"
    decoder = "formats/decoders/signed.cuh"
    decode_instructions = 2.5

    @cached_property
    def activations(self) -> ActivationFormat:
        return Int8Activations()

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        scales = (rows.abs().amax(1) / ((1 << (self.bits - 1)) - 1)).clamp_min(TINY)
        return {"codes": (rows / scales[:, None]).round_(), "scales": scales}

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return super().pack_codes(codes + (1 << (self.bits - 1)))  # uint8 wraps, undoing two's complement

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        return super().unpack_codes(packed) - (1 << (self.bits - 1))


class W2A8(SignedFormat):
    name, bits = "w2a8", 2

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        """The least-squares scale, rather than the mean magnitude, keeps a ternary weight as it is."""
        sizes = rows.abs()
        kept = sizes > _TERNARY_THRESHOLD * sizes.mean(1, keepdim=True)
        scales = (sizes * kept).sum(1, dtype=torch.float64) / kept.sum(1).clamp_min(1)
        return {"codes": rows.sign() * kept, "scales": scales.float()}


class W4A8(SignedFormat):
    name, bits = "w4a8", 4


class W8A8(StoredAsOperands, SignedFormat):
    name = "w8a8"
