"""w2a8 and w4a8: signed integers with a scale for each group, against int8 tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from kgen.common.lazy import torch
from kgen.common.tensors import in_groups, row_chunks
from kgen.formats.format import Format, as_format
from kgen.formats.parts import Dice, Part, Tensors
from kgen.formats.weights.base import WeightFormat
from kgen.formats.weights.grouped import GroupedFormat
from kgen.formats.weights.signed import NARROW_OPTIONS, W2A8, W4A8, SignedFormat, ternary_scales
from kgen.formats.weights.unsigned import Fit, join_zeros, quantize_range, split_zeros, up_to_bfloat16

_LEAST_SCALE = 2.0**-100  # so that a row's multiplier is an ordinary float32
# Real layers nearly always have a few rows with an outlier. One scale in so many may be so much further down.
_FEW, _FURTHER = 64, 4
_SPARE_BITS = (1 << 19) - 1  # of a multiplier: five significant bits times a 16-bit scale leave a byte free


@dataclass(frozen=True)
class GroupedSigned(GroupedFormat, SignedFormat):
    """Kernels scale each group's MMA result, or with scale_bits=16 may round the scaled weights to int8.

    For that, a row's scales are packed times a multiplier that brings its largest weight up to nearly 127,
    counted in units of 2^-bits. The multiplier is short, so the products are exact.
    """

    options = NARROW_OPTIONS
    decode_instructions = 3.0
    scaling_decode_instructions = 6.5

    by_row: ClassVar[type[WeightFormat]]
    with_zeros: ClassVar[type[WeightFormat]]

    @classmethod
    def variant(cls, format: Format) -> type[WeightFormat]:
        if not format.symmetric:
            return cls.with_zeros
        return cls if format.group_size else cls.by_row

    @property
    def _short(self) -> bool:
        return bool(self.format.scale_bits == 16)

    @property
    def _span(self) -> int:
        """Of a row's scales. At its far end a step between codes is still about two of int8's."""
        return 128 >> self.bits

    @property
    def scaling_decoder(self) -> str | Path | None:
        return "formats/decoders/scaled_int8.cuh" if self._short else None

    @property
    def general_format(self) -> Format:
        return as_format(self.format, scale_bits=32)

    @property
    def bounds_scales(self) -> bool:
        return self._short

    def misfit(self, tensors: Tensors) -> str | None:
        if not self._short:
            return None
        scales, multipliers = tensors["scales"], self._multipliers(tensors)[:, None]
        kept = ((scales * multipliers).view(torch.int32) & ~0xFF).view(torch.float32) / multipliers
        if (scales.view(torch.int32) & 0x1FFF).any() or not torch.equal(kept, scales):
            return (
                "scale_bits=16 takes scales that fit a 16-bit float; got wider ones, "
                "which kgen will not round: pass scale_bits=32"
            )
        used, floors = self._sizes_in_use(tensors), self._floors(scales)
        stray = (used < floors).sum() * _FEW > used.numel()
        if stray or (used < (floors / _FURTHER).clamp_min(_LEAST_SCALE)).any():
            return (
                f"scale_bits=16 takes scales of at least 2^-100 and 1/{self._span} of their row's largest, "
                f"or for one in {_FEW} 1/{self._span * _FURTHER}; got smaller ones, which kgen will not "
                "round: pass scale_bits=32"
            )
        return None

    def _floors(self, scales: torch.Tensor) -> torch.Tensor:
        return (scales.abs().amax(1, keepdim=True) / self._span).clamp_min(_LEAST_SCALE)

    def _sizes_in_use(self, tensors: Tensors) -> torch.Tensor:
        """A group of zeros stays one under any scale, so a small scale of such a group counts as infinite."""
        sizes, (n, k) = tensors["scales"].abs(), tensors["codes"].shape
        small = sizes < self._floors(sizes)
        for rows in row_chunks(n, k):
            if small[rows].any():
                used = in_groups(self.values(tensors, rows) != 0, self.group_size or k).any(-1)
                sizes[rows].masked_fill_(~used, torch.inf)
        return sizes

    def _fitted(self, scales: torch.Tensor) -> torch.Tensor:
        if not self._short:
            return scales
        scales = up_to_bfloat16(scales)
        return torch.maximum(scales, self._floors(scales))

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        return quantize_signed(self, rows, self.format.symmetric, self._fitted)

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        """Whole numbers of int8's steps, since each row's first group brings its largest weight near 127."""
        shape, top = self.parts(n, k)["scales"].shape, 127 // self._longest_reach
        steps = dice.integers(-(-top // self._span), top + 1, *shape)
        steps[:, 0] = top
        signs = 2 * dice.integers(0, 2, *shape) - 1
        scales = steps * signs / (256 << dice.integers(0, 3, n, 1))
        return super().random(dice, n, k) | {
            "scales": scales if self._short else scales * dice.near_one(*shape)
        }

    @property
    def _longest_reach(self) -> int:
        return self._middle

    def _reaches(self, parts: Tensors) -> torch.Tensor | int:
        """The furthest that each group's codes can be from its zero point."""
        return self._middle

    def _multipliers(self, parts: Tensors) -> torch.Tensor:
        largest = (parts["scales"].abs().double() * self._reaches(parts)).amax(1).clamp_min(_LEAST_SCALE)
        return (((127 << self.bits) / largest).float().view(torch.int32) & ~_SPARE_BITS).view(torch.float32)

    def to_words(self, parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._short:
            return super().to_words(parts)
        multipliers = self._multipliers(parts)
        return (parts["scales"] * multipliers[:, None]).view(torch.int32), multipliers.reciprocal()

    def from_words(self, words: torch.Tensor, packed: Tensors, k: int) -> Tensors:
        if not self._short:
            return super().from_words(words, packed, k)
        nearest = packed["scales"].reciprocal().view(torch.int32) + _SPARE_BITS // 2 & ~_SPARE_BITS
        return {"scales": words.view(torch.float32) / nearest.view(torch.float32)[:, None]}


class _WithZeros(GroupedSigned):
    """Zero points are signed, as the codes are."""

    decoder = "formats/decoders/less_zero.cuh"
    scale_rule = "formats/scales/zero_points.cuh"
    decode_instructions = 4.5

    @property
    def group_bits(self) -> int:
        return 2 * int(self.format.scale_bits)

    def parts(self, n: int, k: int) -> dict[str, Part]:
        parts, bounds = super().parts(n, k), (-self._middle, self._middle - 1)
        return parts | {"zeros": replace(parts["scales"], dtype="int16", bounds=bounds)}

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        tensors = super().random(dice, n, k)
        zeros = dice.integers(-self._middle, self._middle, *tensors["scales"].shape, dtype=torch.int16)
        zeros[:, 0] = -self._middle
        return tensors | {"zeros": zeros}

    def values(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return super().values(tensors, rows) - self.by_column(tensors, "zeros", rows)

    @property
    def _longest_reach(self) -> int:
        return 2 * self._middle - 1

    def _reaches(self, parts: Tensors) -> torch.Tensor:
        return torch.maximum(self._middle + parts["zeros"], self._middle - 1 - parts["zeros"])

    def to_words(self, parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        words, factors = super().to_words(parts)
        return join_zeros(words, parts["zeros"] + self._middle, self._short), factors

    def from_words(self, words: torch.Tensor, packed: Tensors, k: int) -> Tensors:
        scales, zeros = split_zeros(words, self._short)
        return super().from_words(scales, packed, k) | {"zeros": zeros - self._middle}


class AsymmetricW2A8(_WithZeros):
    name, bits = "w2a8", 2


class AsymmetricW4A8(_WithZeros):
    name, bits = "w4a8", 4


class GroupedW2A8(GroupedSigned):
    name, bits = "w2a8", 2
    by_row, with_zeros = W2A8, AsymmetricW2A8

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        """Each weight takes the nearest of the ternary levels, or the fourth."""
        size = self.format.group_size
        scales = self._fitted(ternary_scales(rows, size))
        codes = (in_groups(rows, size) / scales[..., None]).nan_to_num_(0.0).round_().clamp_(-2, 1)
        return {"codes": codes.flatten(1)[:, : rows.shape[1]], "scales": scales}


class GroupedW4A8(GroupedSigned):
    name, bits = "w4a8", 4
    by_row, with_zeros = W4A8, AsymmetricW4A8


def quantize_signed(weights: GroupedFormat, rows: torch.Tensor, symmetric: bool, fitted: Fit) -> Tensors:
    tensors, middle = quantize_range(weights, rows, symmetric, fitted), 1 << (weights.bits - 1)
    zeros = {} if symmetric else {"zeros": tensors["zeros"] - middle}
    return {"codes": tensors["codes"].sub_(middle), "scales": tensors["scales"], **zeros}
