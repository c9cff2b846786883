"""Quantizing a float weight."""

from __future__ import annotations

from typing import Any

import torch

from kgen.common.sizes import checked_experts
from kgen.common.tensors import temporaries_within
from kgen.formats.format import Format, as_format
from kgen.quant.quantizing import quantize_plain
from kgen.weight import Weight

_SPARE = 0.4  # what quantizing a stack may hold beside its result, as a share of that


def quantize(weight: torch.Tensor, format: str | Format, **options: Any) -> Weight:
    """Quantizes a float [N, K] matrix, or [E, N, K] experts, on its own device."""
    chosen = as_format(format, **options)
    if isinstance(weight, torch.Tensor) and weight.dim() == 3:
        checked_experts("E of weight", len(weight), max(1, weight.shape[1]))
        result_bytes, unpacked_bytes = weight.numel() * chosen.bits / 8, weight[0].numel()
        with temporaries_within(_SPARE * result_bytes - unpacked_bytes):
            return Weight._from_experts(len(weight), lambda expert: quantize_plain(weight[expert], chosen))
    return Weight._from_plain(quantize_plain(weight, chosen))
