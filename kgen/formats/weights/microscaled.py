"""mxfp4, nvfp4 and mxfp8: small floats with a one-byte scale for each group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div
from kgen.common.tensors import (
    TINY,
    check_divisor,
    from_nibbles,
    in_groups,
    largest_magnitude,
    spread,
    to_nibbles,
)
from kgen.errors import ArgumentError
from kgen.formats.activations.base import ActivationFormat
from kgen.formats.activations.e4m3 import E4m3Activations
from kgen.formats.format import Format
from kgen.formats.parts import Dice, Part, Tensors
from kgen.formats.weights import lanes
from kgen.formats.weights.base import WeightFormat
from kgen.formats.weights.fp8 import check_e4m3, random_e4m3
from kgen.formats.weights.grouped import GroupedFormat
from kgen.formats.weights.levels import LevelFormat, with_negatives

_TOP_EXPONENT = 254
_TOP_LIFT = 11  # E2M1's levels are all normal in e4m3 at 12 successive powers of two


@dataclass(frozen=True)
class MicroscaledFormat(GroupedFormat):
    """A `Group` holds a whole block's scales, and the decoder applies them exactly."""

    decode_instructions = 5.5
    promoted = False

    scale_dtypes: ClassVar[tuple[str, ...]]  # in which files hold the bytes
    scale_values: ClassVar[str]

    @staticmethod
    def from_bytes(stored: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    @staticmethod
    def to_bytes(scales: torch.Tensor) -> torch.Tensor:
        """Exact only for values that `from_bytes` can give. The sign is dropped."""
        raise NotImplementedError

    @property
    def group_bits(self) -> int:
        return 8

    @property
    def group_bytes(self) -> int:
        return self.block_k // int(self.format.group_size)

    def group_k(self, k: int) -> int:
        return self.block_k

    def parts(self, n: int, k: int) -> dict[str, Part]:
        parts = super().parts(n, k)
        return parts | {"scales": replace(parts["scales"], raw_dtypes=self.scale_dtypes)}

    def completed(self, tensors: Tensors) -> Tensors:
        given = tensors["scales"]
        scales = self.from_bytes(given) if given.itemsize == 1 else given
        if not torch.equal(self.from_bytes(self.to_bytes(scales)), scales):
            raise ArgumentError(
                f"scales of {self.name} must be {self.scale_values}; got others, which kgen will not round"
            )
        return tensors | {"scales": scales}

    def _words_of(self, stored: torch.Tensor) -> torch.Tensor:
        by_field = in_groups(stored, self.group_bytes).unflatten(-1, (self.fields, -1))
        return by_field.mT.flatten().contiguous().view(torch.int32).view(*by_field.shape[:2], -1)

    def _bytes_of(self, words: torch.Tensor, k: int) -> torch.Tensor:
        by_half = words.flatten().view(torch.uint8).view(*words.shape[:2], -1, self.fields)
        return by_half.mT.flatten(1)[:, : self.parts(1, k)["scales"].shape[1]]

    def saved_parts(self, n: int, k: int) -> dict[str, Part]:
        parts = super().saved_parts(n, k)
        return parts | {"scales": replace(parts["scales"], dtype="uint8")}

    def to_saved(self, parts: Tensors) -> Tensors:
        return parts | {"scales": self.to_bytes(parts["scales"])}

    def from_saved(self, saved: Tensors) -> Tensors:
        return saved | {"scales": self.from_bytes(saved["scales"])}


class _E2m1(MicroscaledFormat, LevelFormat):
    bits = 4
    levels = with_negatives((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
    decoder = "formats/decoders/e2m1.cuh"

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return super().pack_codes((codes & 7) << 1 | codes >> 3)  # the sign goes last

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        codes = super().unpack_codes(packed)
        return (codes & 1) << 3 | codes >> 1


class _Ue8m0Scaled(MicroscaledFormat):
    scale_rule = "formats/scales/ue8m0.cuh"
    scale_dtypes, scale_values = ("uint8", "float8_e8m0fnu"), "powers of two from 2^-127"

    @staticmethod
    def from_bytes(stored: torch.Tensor) -> torch.Tensor:
        """Byte 0 is a subnormal, and byte 255 is not finite."""
        return (stored.view(torch.uint8).int() << 23).clamp_min(1 << 22).view(torch.float32)

    @staticmethod
    def to_bytes(scales: torch.Tensor) -> torch.Tensor:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        tensors = super().random(dice, n, k)
        return tensors | {"scales": (1 << dice.integers(0, 5, *tensors["scales"].shape)) / 256}

    def to_words(self, parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        stored = self.to_bytes(parts["scales"])
        return self._words_of(stored + (_TOP_EXPONENT - stored.amax(1, keepdim=True))), parts["scales"].amax(
            1
        )

    def from_words(self, words: torch.Tensor, packed: Tensors, k: int) -> Tensors:
        raised = _TOP_EXPONENT - self.to_bytes(packed["scales"][:, None])
        return {"scales": self.from_bytes(self._bytes_of(words, k) - raised)}


class Mxfp4(_Ue8m0Scaled, _E2m1):
    name = "mxfp4"
    options = {"group_size": (32,), "activations": (None, "fp8"), "fast_accum": (False, True)}

    @classmethod
    def variant(cls, format: Format) -> type[WeightFormat]:
        if format.fast_accum and not format.activations:
            raise ArgumentError("fast_accum must be False unless activations='fp8'; got True")
        return FastMxfp4Fp8 if format.fast_accum else Mxfp4Fp8 if format.activations else cls

    def scales_for(self, largest: torch.Tensor) -> torch.Tensor:
        # Up to 7 times the scale, clipping to 6 costs no more than rounding with twice the scale would.
        exponents = (largest.view(torch.int32) + (1 << 21) >> 23) - 2
        return self.from_bytes(exponents.clamp(0, 252).to(torch.uint8))


class Mxfp4Fp8(Mxfp4):
    """Against e4m3 tokens. An operand is a level times its scale's share of the largest in its block."""

    decoder = "formats/decoders/e2m1_as_e4m3.cuh"
    scale_rule = "formats/scales/lifted.cuh"
    decode_instructions = 6.0
    promoted = True
    reach = "run of 128 weights"  # over which one scale is the largest

    @cached_property
    def activations(self) -> ActivationFormat:
        return E4m3Activations()

    @property
    def general_format(self) -> Format:
        return Format(self.name)

    wider_format = general_format
    bounds_scales = True

    def generalized(self, tensors: Tensors) -> Tensors:
        return {name: tensor for name, tensor in tensors.items() if name != "input_scale"}

    def _tops(self, scales: torch.Tensor) -> torch.Tensor:
        """For each group, the largest scale in its block."""
        return spread(in_groups(scales, self.group_bytes).amax(-1), self.group_bytes, scales.shape[1])

    def _fitted(self, scales: torch.Tensor) -> torch.Tensor:
        return torch.maximum(scales, self._tops(scales) / (1 << _TOP_LIFT))

    def misfit(self, tensors: Tensors) -> str | None:
        if torch.equal(self._fitted(tensors["scales"]), tensors["scales"]):
            return None
        return (
            f"activations='fp8' takes scales that are within 2^{_TOP_LIFT} of the largest in their "
            f"{self.reach}; got smaller ones, which kgen will not round: pass activations=None"
        )

    def completed(self, tensors: Tensors) -> Tensors:
        """Writers give a group of zeros any scale. One that is out of reach changes, which moves no value."""
        tensors = super().completed(tensors)
        if "g_idx" in tensors or not self.misfit(tensors):
            return tensors
        scales, used = tensors["scales"], in_groups(tensors["codes"] & 7, self.format.group_size).amax(-1) > 0
        least = self.from_bytes(scales.new_zeros((), dtype=torch.uint8))
        return tensors | {"scales": torch.where(used, scales, self._fitted(torch.where(used, scales, least)))}

    def scales_for(self, largest: torch.Tensor) -> torch.Tensor:
        return self._fitted(super().scales_for(largest))

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        tensors = super().random(dice, n, k)
        shape = tensors["scales"].shape
        return tensors | {"scales": (1 << dice.integers(0, _TOP_LIFT + 1, *shape)) / (1 << _TOP_LIFT + 4)}

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        by_word = lanes.to_words(in_groups(codes, self.block_k), self.fields)
        signs = by_word >> 3
        words = to_nibbles((by_word & 7).flatten(-2)) | signs[..., 0, :] << 7 | signs[..., 1, :] << 3
        return words.flatten(1)

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        words = packed.view(len(packed), -1, self.block_bytes // 4, 4)
        signs = torch.stack((words >> 4, words), dim=-2) & 8
        return lanes.from_words(from_nibbles(words & 0x77, 8).unflatten(-1, (self.fields, 4)) | signs)

    def to_words(self, parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        scales, tops = parts["scales"], self._tops(parts["scales"])
        lifts = in_groups(self.to_bytes(scales).int() - self.to_bytes(tops) + _TOP_LIFT, self.group_bytes)
        words, factors = self._top_words(tops[:, :: self.group_bytes].contiguous())
        return words | (lifts << self._lift_places(lifts)).sum(-1, dtype=torch.int32), factors

    def from_words(self, words: torch.Tensor, packed: Tensors, k: int) -> Tensors:
        tops = self.to_bytes(GroupedFormat.from_words(self, words & ~0xFFFF, packed, k)["scales"])
        exponents = tops[..., None] + (words[..., None] >> self._lift_places(words) & 15) - _TOP_LIFT
        return {
            "scales": self.from_bytes(exponents.byte().flatten(1)[:, : ceil_div(k, self.format.group_size)])
        }

    def _top_words(self, tops: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return GroupedFormat.to_words(self, {"scales": tops})

    def _lift_places(self, like: torch.Tensor) -> torch.Tensor:
        return 4 * torch.arange(self.group_bytes, dtype=torch.int32, device=like.device)


class FastMxfp4Fp8(Mxfp4Fp8):
    """Shares are of the row's largest scale, so the tensor cores can add up all of K."""

    promoted = False
    reach = "row"

    def _tops(self, scales: torch.Tensor) -> torch.Tensor:
        return scales.amax(1, keepdim=True).expand_as(scales)

    def _top_words(self, tops: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.ones_like(tops).view(torch.int32), tops[:, 0].clone()


class Mxfp8(_Ue8m0Scaled):
    """Against 16-bit tokens: before Blackwell, FP8 tensor cores cannot scale each 32 products."""

    name, bits = "mxfp8", 8
    options = {"group_size": (32,)}
    code_dtype = "float8_e4m3fn"
    decoder = "formats/decoders/scaled_e4m3.cuh"

    @property
    def tuned_like(self) -> Format:
        return Format("w8a16")

    def completed(self, tensors: Tensors) -> Tensors:
        check_e4m3(tensors["codes"])
        return super().completed(tensors)

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        groups = in_groups(rows, self.format.group_size)
        # 448 is 1.75 times 2^8, so a greater fraction carries into the exponent.
        exponents = (groups.abs().amax(-1).view(torch.int32) + (1 << 21) - 1 >> 23) - 8
        scales = self.from_bytes(exponents.clamp_(min=0).byte())
        return {"codes": (groups / scales[..., None]).flatten(1)[:, : rows.shape[1]], "scales": scales}

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        shape = self.parts(n, k)["scales"].shape
        return {"codes": random_e4m3(dice, n, k), "scales": (1 << dice.integers(0, 5, *shape)) / 4096}


class Nvfp4(_E2m1):
    name = "nvfp4"
    options = {"group_size": (16,)}
    scale_rule = "formats/scales/e4m3.cuh"
    scale_dtypes, scale_values = ("float8_e4m3fn",), "e4m3 values from 0 to 448"

    @staticmethod
    def from_bytes(stored: torch.Tensor) -> torch.Tensor:
        return stored.view(torch.float8_e4m3fn).float()

    @staticmethod
    def to_bytes(scales: torch.Tensor) -> torch.Tensor:
        return scales.abs().to(torch.float8_e4m3fn).view(torch.uint8)

    def parts(self, n: int, k: int) -> dict[str, Part]:
        return super().parts(n, k) | {"global_scale": Part("float32", (n,), from_number=True)}  # it divides

    def completed(self, tensors: Tensors) -> Tensors:
        if "global_scale" in tensors:
            check_divisor("global_scale", tensors["global_scale"])
        return super().completed(tensors)

    def shared_tensors(self, weight: torch.Tensor) -> Tensors:
        return {"global_scale": (6 * 448 / largest_magnitude(weight)).clamp_max(1 / TINY).repeat(len(weight))}

    def scales_for(self, largest: torch.Tensor) -> torch.Tensor:
        return (largest / 6).to(torch.float8_e4m3fn).float()

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        return super().quantize(rows * shared["global_scale"][0], shared)

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        shape = self.parts(n, k)["scales"].shape
        scales = (1 << dice.integers(0, 5, *shape)) * dice.integers(0, 16, *shape) / 512  # some subnormal
        return super().random(dice, n, k) | {"scales": scales, "global_scale": dice.near_one(n)}

    def operands(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return super().operands(tensors, rows) / tensors["global_scale"][rows, None]

    def to_words(self, parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        return self._words_of(self.to_bytes(parts["scales"])), parts["global_scale"].reciprocal()

    def from_words(self, words: torch.Tensor, packed: Tensors, k: int) -> Tensors:
        return {"scales": self.from_bytes(self._bytes_of(words, k))}
