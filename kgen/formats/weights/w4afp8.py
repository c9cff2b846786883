"""w4afp8: signed 4-bit integers with a scale for each group, against e4m3 tokens."""

from __future__ import annotations

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.tensors import from_nibbles, in_groups, row_chunks, to_nibbles
from kgen.formats.activations.base import ActivationFormat
from kgen.formats.activations.e4m3 import E4m3Activations
from kgen.formats.format import Format, as_format
from kgen.formats.parts import Tensors
from kgen.formats.weights import lanes
from kgen.formats.weights.base import WeightFormat
from kgen.formats.weights.grouped import GroupedFormat
from kgen.formats.weights.signed_groups import quantize_signed
from kgen.formats.weights.unsigned import up_to_bfloat16

_CODES = (1, 3, 5, 7, -1, -3, -5, -7, 2, 6, 4, 0, -2, -6, -4, -8)  # of each nibble, in int4_to_e4m3.cuh
_SPAN = 1 << 10  # of a row's scales, over which every product is a normal e4m3
_LEAST_SCALE = 2.0**-61  # that a row's power of two can bring into that range


class W4AFp8(GroupedFormat):
    """FP8 MMA results must be promoted every 128 products anyway, so they take the scales exactly."""

    name, bits = "w4afp8", 4
    options = {"group_size": (128, 64, None), "fast_accum": (False, True)}
    code_dtype = "int8"
    decoder = "formats/decoders/zigzag.cuh"
    decode_instructions = 4.0

    @classmethod
    def variant(cls, format: Format) -> type[WeightFormat]:
        return FastW4AFp8 if format.fast_accum else cls

    @cached_property
    def activations(self) -> ActivationFormat:
        return E4m3Activations()

    @property
    def wider_format(self) -> Format:
        return Format("w4a16", group_size=self.format.group_size, symmetric=True)

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        return quantize_signed(self, rows, True, up_to_bfloat16)

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        signed = codes.view(torch.int8)
        return super().pack_codes((signed << 1 ^ signed >> 7).view(torch.uint8))

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        zigzag = super().unpack_codes(packed)
        return zigzag >> 1 ^ (zigzag & 1) * 0xFF


class FastW4AFp8(W4AFp8):
    """The decoder rounds scaled weights to e4m3, and the tensor cores add up all of K."""

    decoder = "formats/decoders/int4_to_e4m3.cuh"
    decode_instructions = 6.0
    promoted = False
    bounds_scales = True

    @property
    def general_format(self) -> Format:
        return as_format(self.format, fast_accum=False)

    def misfit(self, tensors: Tensors) -> str | None:
        scales, codes = tensors["scales"], tensors["codes"]
        small, size = scales < _fitted(scales), self.group_size or codes.shape[1]
        # A group of zeros stays one under any scale.
        lost = (
            small[rows].any() and (small[rows] & in_groups(codes[rows] != 0, size).any(-1)).any()
            for rows in row_chunks(*codes.shape)
        )
        saturates = self.to_words(tensors)[0].view(torch.float32).max() >= 1 << 14
        if not (scales.signbit().any() or saturates or any(lost)):
            return None
        return (
            f"fast_accum=True takes positive scales of at least 2^-61 and 1/{_SPAN} of their row's largest; "
            "got others: pass fast_accum=False"
        )

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        return quantize_signed(self, rows, True, lambda scales: _fitted(up_to_bfloat16(scales)))

    def operands(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        fractions, exponents = self.dequantize(tensors, rows).float().frexp()
        return (16 * fractions).round_().double() * torch.exp2(exponents.double() - 4)

    def dequantize(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return super().operands(tensors, rows)

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        nibbles = codes.new_tensor([_CODES.index(code) for code in (*range(8), *range(-8, 0))])
        by_word = lanes.to_words(in_groups(codes, self.block_k), self.fields)
        return to_nibbles(nibbles[(by_word & 15).int()].flatten(1))

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        nibbles = from_nibbles(packed, 2 * packed.shape[1]).view(
            len(packed), -1, self.block_bytes // 4, self.fields, 4
        )
        return lanes.from_words(packed.new_tensor([code & 0xFF for code in _CODES])[nibbles.int()])


def _fitted(scales: torch.Tensor) -> torch.Tensor:
    return torch.maximum(scales, scales.amax(1, keepdim=True) / _SPAN).clamp_min_(_LEAST_SCALE)
