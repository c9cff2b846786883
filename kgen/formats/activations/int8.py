"""int8 tokens, with one scale each."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from kgen.common.lazy import torch
from kgen.formats.activations.eight_bit import EightBitActivations, statically_scaled
from kgen.formats.format import Format
from kgen.formats.parts import Tensors


@dataclass(frozen=True)
class Int8Activations(EightBitActivations):
    template = "formats/activations/int8.cuh"
    value_dtype = "int8"

    @property
    def plainest_format(self) -> Format:
        return Format("w8a8")

    def operand(self, dtype: str) -> str:
        return "i8"

    def input_key(self, packed: Mapping[str, torch.Tensor], k: int) -> Hashable:
        return ("int8", k, packed["input_scale"].item()) if self.is_static(packed) else ("int8", k)

    def quantize(self, x: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_static(tensors):
            return quantize_int8(x)
        values, scales = statically_scaled(x, tensors["input_scale"])
        return values.round().clamp(-128, 127).nan_to_num(0.0).to(torch.int8), scales

    def operands(
        self, values: torch.Tensor, scales: torch.Tensor, tensors: Tensors
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        return values.double(), scales.unsqueeze(-1)  # unscaled, so that the products are exact


def quantize_int8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 [..., K], and a float32 scale for each token."""
    x = x.detach().float()
    largest = x.abs().amax(-1).clamp_min(1e-10)
    values = (x * (largest.reciprocal() * 127).unsqueeze(-1)).round()
    return values.nan_to_num(0.0).to(torch.int8), largest * (1 / 127)
