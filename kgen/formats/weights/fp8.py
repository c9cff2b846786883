"""fp8: e4m3 weights, scaled by block, row or tensor, against e4m3 tokens."""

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
from kgen.formats.weights.base import StoredAsOperands


@dataclass(frozen=True)
class Fp8(StoredAsOperands):
    name = "fp8"
    options = {
        "weight_scale": ("block", "row", "tensor"),
        "activation_scale": ("block", "token"),
        "ue8m0": (False, True),
    }
    code_dtype = "float8_e4m3fn"
    scale_rule = "formats/scales/blocks.cuh"
    promoted = True  # whatever the scales, since the tensor cores keep only 14 bits

    @cached_property
    def activations(self) -> ActivationFormat:
        return E4m3Activations(self.format.activation_scale, self.format.ue8m0)

    @property
    def block_rows(self) -> int:
        """The weight rows that share a block's scale."""
        return FP8_BLOCK

    @property
    def group_bytes(self) -> int:
        return 4

    @cached_property
    def scales_channels(self) -> bool:
        return bool(self.format.weight_scale != "block")

    @property
    def tuned_like(self) -> Format:
        return Format(self.name)

    def group_k(self, k: int) -> int:
        return FP8_BLOCK

    def parts(self, n: int, k: int) -> dict[str, Part]:
        blocks = ceil_div(n, self.block_rows), ceil_div(k, FP8_BLOCK)
        by_kind = {
            "block": Part("float32", blocks, self.block_rows, FP8_BLOCK),
            "row": Part("float32", (n,)),
            "tensor": Part("float32", (1,), ALL_ROWS),
        }
        return {"scales": by_kind[self.format.weight_scale]}

    def completed(self, tensors: Tensors) -> Tensors:
        codes = tensors["codes"].view(torch.uint8)
        if any(((codes[rows] & 0x7F) == 0x7F).any() for rows in row_chunks(*codes.shape)):
            raise ArgumentError("codes must be finite; got NaN")
        return tensors

    @property
    def general_format(self) -> Format:
        return as_format(self.format, weight_scale="row") if self.scales_channels else self.format

    def generalized(self, tensors: Tensors) -> Tensors:
        if not self.scales_channels:
            return tensors
        return tensors | {"scales": tensors["scales"].expand(len(tensors["codes"]))}

    def shared_tensors(self, weight: torch.Tensor) -> Tensors:
        if self.format.weight_scale != "tensor":
            return {}
        return {"scales": e4m3_scales(largest_magnitude(weight), self.format.ue8m0)}

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        if shared:
            return {"codes": to_e4m3(rows, shared["scales"])}
        if self.scales_channels:
            codes, scales = quantize_e4m3(rows, rows.shape[1], self.format.ue8m0)
            return {"codes": codes, "scales": scales.flatten()}
        return dict(zip(("codes", "scales"), quantize_e4m3_blocks(rows, self.format.ue8m0)))

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        codes = (100 * dice.normal(n, k)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"codes": codes, "scales": dice.near_one(*self.parts(n, k)["scales"].shape) / 256}

    def operands(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        values, scales = super().operands(tensors, rows), self.generalized(tensors)["scales"]
        if self.scales_channels:
            return values * scales[rows, None]
        return values * spread(scales.repeat_interleave(self.block_rows, 0)[rows], FP8_BLOCK, values.shape[1])

    def scaled(
        self, products: torch.Tensor, token_scales: torch.Tensor | None, tensors: Tensors, rows: slice
    ) -> torch.Tensor:
        return products

    def dequantize(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return self.operands(tensors, rows)


def quantize_e4m3_blocks(x: torch.Tensor, ue8m0: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [N, K], and a float32 scale for each 128x128 block."""
    n, k = x.shape
    groups = in_groups(x.detach(), FP8_BLOCK)
    scales = e4m3_scales(in_groups(groups.abs().amax(-1).T, FP8_BLOCK).amax(-1).T.contiguous(), ue8m0)
    by_row = scales.repeat_interleave(FP8_BLOCK, 0)[:n, :, None]
    return to_e4m3(groups, by_row).flatten(1)[:, :k].contiguous(), scales
