"""e4m3 tokens, with a scale for each token or for each 128 values."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div
from kgen.common.tensors import in_groups, spread
from kgen.formats.activations.eight_bit import EightBitActivations, statically_scaled
from kgen.formats.format import Format
from kgen.formats.parts import Tensors

FP8_BLOCK = 128
_FLOAT32_EXPONENT = 0x7F800000
_FLOAT32_FRACTION = 0x007FFFFF


@dataclass(frozen=True)
class E4m3Activations(EightBitActivations):
    scale: str = "token"  # or "block"
    ue8m0: bool = False  # whether scales are rounded up to powers of two

    template = "formats/activations/e4m3.cuh"
    value_dtype = "float8_e4m3fn"
    least_capability = 89

    @property
    def group_k(self) -> int:
        return FP8_BLOCK if self.scale == "block" else 0

    @property
    def plainest_format(self) -> Format:
        return Format("fp8", activation_scale=self.scale, ue8m0=self.ue8m0)

    def operand(self, dtype: str) -> str:
        return "e4m3"

    def input_key(self, packed: Mapping[str, torch.Tensor], k: int) -> Hashable:
        if self.is_static(packed):
            return ("e4m3", k, packed["input_scale"].item())
        return ("e4m3", k, self.scale, self.ue8m0)

    def quantize(self, x: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_static(tensors):
            values, scales = statically_scaled(x, tensors["input_scale"])
            return values.clamp(-448, 448).to(torch.float8_e4m3fn), scales
        values, scales = quantize_e4m3(x, self.group_k or x.shape[-1], self.ue8m0)
        return values, scales if self.group_k else scales.squeeze(-1)

    def operands(
        self, values: torch.Tensor, scales: torch.Tensor, tensors: Tensors
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        values, scales, k = values.detach().double(), scales.detach(), values.shape[-1]
        by_column = spread(block_scales(scales, k), FP8_BLOCK, k) if self.group_k else scales.unsqueeze(-1)
        return values * by_column, None


def e4m3_scales(largest: torch.Tensor, ue8m0: bool) -> torch.Tensor:
    scales = largest.float().clamp_min(1e-4) * (1 / 448)
    if not ue8m0:
        return scales
    powers = ((scales.view(torch.int32) + _FLOAT32_FRACTION) & _FLOAT32_EXPONENT).view(torch.float32)
    return torch.where(scales.isnan(), scales, powers)


def to_e4m3(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (x.float() * scales.reciprocal()).to(torch.float8_e4m3fn)


def quantize_e4m3(x: torch.Tensor, size: int, ue8m0: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [..., K], and a float32 scale for each `size` values: [..., ceil(K / size)]."""
    groups = in_groups(x.detach(), size)
    scales = e4m3_scales(groups.abs().amax(-1), ue8m0)
    return to_e4m3(groups, scales.unsqueeze(-1)).flatten(-2)[..., : x.shape[-1]].contiguous(), scales


def block_scales(scales: torch.Tensor, k: int) -> torch.Tensor:
    """float32 [..., ceil(K / 128)], from the same or from packed UE8M0."""
    if scales.dtype == torch.float32:
        return scales
    exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
    return (exponents[..., : ceil_div(k, FP8_BLOCK)] << 23).view(torch.float32)
