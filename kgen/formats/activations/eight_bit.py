"""What int8 and e4m3 tokens share: one prologue, and a scale that the weight may fix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kgen.common.lazy import torch
from kgen.common.tensors import check_divisor
from kgen.formats.activations.base import ActivationFormat
from kgen.formats.parts import SHARED, Part, Tensors


@dataclass(frozen=True)
class EightBitActivations(ActivationFormat):
    prologues = ("quantize",)
    float_types = ("bf16", "f16", "f32")
    operand_bytes = 1

    def parts(self, k: int) -> dict[str, Part]:
        static = Part("float32", (1,), SHARED, optional=True, from_number=True, meaning="static input scale")
        return {} if self.group_k else {"input_scale": static}

    def completed(self, tensors: Tensors) -> Tensors:
        if self.is_static(tensors):
            check_divisor("input_scale", tensors["input_scale"])
        return tensors

    def arguments(self, packed: Mapping[str, torch.Tensor], k: int) -> dict[str, Any]:
        return {"static_scale": packed.get("input_scale", 0)}

    def is_static(self, packed: Mapping[str, torch.Tensor]) -> bool:
        return "input_scale" in packed


def statically_scaled(x: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """x over `scale`, and for each token `scale`, or NaN if the token is not finite."""
    x = x.detach().float()
    scales = x.abs().amax(-1) * 0 + scale[0]
    return x * scales.reciprocal().unsqueeze(-1), scales
