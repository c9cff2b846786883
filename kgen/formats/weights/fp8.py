"""fp8 and fp8a16: e4m3 weights, scaled by block, row or tensor, against e4m3 or 16-bit tokens."""

from __future__ import annotations

from dataclasses import dataclass

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div
from kgen.common.tensors import in_groups, largest_magnitude, row_chunks, spread
from kgen.errors import ArgumentError
from kgen.formats.activations.base import ActivationFormat
from kgen.formats.activations.e4m3 import FP8_BLOCK, E4m3Activations, e4m3_scales, quantize_e4m3, to_e4m3
from kgen.formats.format import Format, as_format
from kgen.formats.parts import ALL_ROWS, Dice, Part, Tensors
from kgen.formats.weights.base import StoredAsOperands, WeightFormat
from kgen.formats.weights.grouped import GroupedFormat

_SCALE_LAYOUTS = ("block", "row", "tensor")


@dataclass(frozen=True)
class E4m3Weights(WeightFormat):
    """Their tensors, their quantizer and their reference, whatever the tokens are."""

    bits = 8
    code_dtype = "float8_e4m3fn"

    @property
    def block_rows(self) -> int:
        """The weight rows that share a block's scale."""
        return FP8_BLOCK

    @cached_property
    def _scaled_last(self) -> bool:
        """Whether no scale changes along K."""
        return bool(self.format.weight_scale != "block")

    @property
    def _ue8m0(self) -> bool:
        return False

    def parts(self, n: int, k: int) -> dict[str, Part]:
        blocks = ceil_div(n, self.block_rows), ceil_div(k, FP8_BLOCK)
        by_kind = {
            "block": Part("float32", blocks, self.block_rows, FP8_BLOCK),
            "row": Part("float32", (n,)),
            "tensor": Part("float32", (1,), ALL_ROWS),
        }
        return {"scales": by_kind[self.format.weight_scale]}

    def completed(self, tensors: Tensors) -> Tensors:
        check_e4m3(tensors["codes"])
        return tensors

    @property
    def general_format(self) -> Format:
        return as_format(self.format, weight_scale="row") if self._scaled_last else self.format

    def generalized(self, tensors: Tensors) -> Tensors:
        if not self._scaled_last:
            return tensors
        return tensors | {"scales": tensors["scales"].expand(len(tensors["codes"]))}

    def shared_tensors(self, weight: torch.Tensor) -> Tensors:
        if self.format.weight_scale != "tensor":
            return {}
        return {"scales": e4m3_scales(largest_magnitude(weight), self._ue8m0)}

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        if shared:
            return {"codes": to_e4m3(rows, shared["scales"])}
        if self._scaled_last:
            codes, scales = quantize_e4m3(rows, rows.shape[1], self._ue8m0)
            return {"codes": codes, "scales": scales.flatten()}
        return dict(zip(("codes", "scales"), quantize_e4m3_blocks(rows, self._ue8m0)))

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        shape = self.parts(n, k)["scales"].shape
        return {"codes": random_e4m3(dice, n, k), "scales": dice.near_one(*shape) / 256}

    def operands(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        values, scales = tensors["codes"][rows].double(), self.generalized(tensors)["scales"]
        if self._scaled_last:
            return values * scales[rows, None]
        return values * spread(scales.repeat_interleave(self.block_rows, 0)[rows], FP8_BLOCK, values.shape[1])

    def scaled(
        self, products: torch.Tensor, token_scales: torch.Tensor | None, tensors: Tensors, rows: slice
    ) -> torch.Tensor:
        return products

    def dequantize(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return self.operands(tensors, rows)


@dataclass(frozen=True)
class Fp8(StoredAsOperands, E4m3Weights):
    name = "fp8"
    options = {"weight_scale": _SCALE_LAYOUTS, "activation_scale": ("block", "token"), "ue8m0": (False, True)}
    scale_rule = "formats/scales/blocks.cuh"
    promoted = True  # whatever the scales, since the tensor cores keep only 14 bits

    @cached_property
    def activations(self) -> ActivationFormat:
        return E4m3Activations(self.format.activation_scale, self.format.ue8m0)

    @property
    def group_bytes(self) -> int:
        return 4

    @property
    def scales_channels(self) -> bool:
        return self._scaled_last

    @property
    def tuned_like(self) -> Format:
        return Format(self.name)

    @property
    def wider_format(self) -> Format:
        return Format("fp8a16", weight_scale=self.format.weight_scale)

    def group_k(self, k: int) -> int:
        return FP8_BLOCK

    @property
    def _ue8m0(self) -> bool:
        return bool(self.format.ue8m0)


class Fp8A16(E4m3Weights):
    name = "fp8a16"
    options = {"weight_scale": _SCALE_LAYOUTS}
    decoder = "formats/decoders/e4m3.cuh"
    decode_instructions = 4.5

    @classmethod
    def variant(cls, format: Format) -> type[WeightFormat]:
        return BlockFp8A16 if format.weight_scale == "block" else cls

    @property
    def decoded_ahead(self) -> float:
        return 0.75

    @property
    def tuned_like(self) -> Format:
        return Format("w8a16")


class BlockFp8A16(Fp8A16, GroupedFormat):
    """Packed, each row has a copy of its blocks' scales, so that they travel as any group's do."""

    @cached_property
    def group_size(self) -> int:
        return FP8_BLOCK

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        tensors = super().random(dice, n, k)
        return tensors | {"scales": dice.integers(1, 16, *tensors["scales"].shape) / 2048}

    def spread_parts(self, parts: Tensors, n: int) -> Tensors:
        return {"scales": parts["scales"].repeat_interleave(self.block_rows, 0)[:n]}

    def unpack_parts(self, packed: Tensors, k: int) -> Tensors:
        return {"scales": super().unpack_parts(packed, k)["scales"][:: self.block_rows].contiguous()}


def random_e4m3(dice: Dice, n: int, k: int) -> torch.Tensor:
    return (100 * dice.normal(n, k)).clamp(-448, 448).to(torch.float8_e4m3fn)


def check_e4m3(codes: torch.Tensor) -> None:
    stored = codes.view(torch.uint8)
    if any(((stored[rows] & 0x7F) == 0x7F).any() for rows in row_chunks(*stored.shape)):
        raise ArgumentError("codes must be finite; got NaN")


def quantize_e4m3_blocks(x: torch.Tensor, ue8m0: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [N, K], and a float32 scale for each 128x128 block."""
    n, k = x.shape
    groups = in_groups(x.detach(), FP8_BLOCK)
    scales = e4m3_scales(in_groups(groups.abs().amax(-1).T, FP8_BLOCK).amax(-1).T.contiguous(), ue8m0)
    by_row = scales.repeat_interleave(FP8_BLOCK, 0)[:n, :, None]
    return to_e4m3(groups, by_row).flatten(1)[:, :k].contiguous(), scales
