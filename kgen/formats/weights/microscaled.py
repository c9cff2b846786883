"""mxfp4 and nvfp4: E2M1 weights with a one-byte scale for each group, against 16-bit tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from kgen.common.lazy import torch
from kgen.common.tensors import TINY, check_divisor, in_groups, largest_magnitude
from kgen.errors import ArgumentError
from kgen.formats.parts import Dice, Part, Tensors
from kgen.formats.weights.levels import LevelFormat, with_negatives

_TOP_EXPONENT = 254


@dataclass(frozen=True)
class MicroscaledFormat(LevelFormat):
    """A `Group` holds a whole block's scales, and the decoder applies them exactly."""

    bits = 4
    levels = with_negatives((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
    decoder = "formats/decoders/e2m1.cuh"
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

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return super().pack_codes((codes & 7) << 1 | codes >> 3)  # the sign goes last

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        codes = super().unpack_codes(packed)
        return (codes & 1) << 3 | codes >> 1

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


class Mxfp4(MicroscaledFormat):
    name = "mxfp4"
    options = {"group_size": (32,)}
    scale_rule = "formats/scales/ue8m0.cuh"
    scale_dtypes, scale_values = ("uint8", "float8_e8m0fnu"), "powers of two from 2^-127"

    @staticmethod
    def from_bytes(stored: torch.Tensor) -> torch.Tensor:
        """Byte 0 is a subnormal, and byte 255 is not finite."""
        return (stored.view(torch.uint8).int() << 23).clamp_min(1 << 22).view(torch.float32)

    @staticmethod
    def to_bytes(scales: torch.Tensor) -> torch.Tensor:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)

    def scales_for(self, largest: torch.Tensor) -> torch.Tensor:
        # Up to 7 times the scale, clipping to 6 costs no more than rounding with twice the scale would.
        exponents = (largest.view(torch.int32) + (1 << 21) >> 23) - 2
        return self.from_bytes(exponents.clamp(0, 252).to(torch.uint8))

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


class Nvfp4(MicroscaledFormat):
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
