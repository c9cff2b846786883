"""BitNet's layer that normalizes its own input."""

from __future__ import annotations

from typing import cast

import torch

from kgen.nn import Linear, autocast
from kgen.ops.norm import rms_norm
from kgen.ops.operators import wants_gradient
from kgen.weight import Weight


class NormedLinear(Linear):
    def __init__(self, w: Weight, bias: torch.Tensor | None, gains: torch.Tensor, eps: float) -> None:
        super().__init__(w, bias)
        self.rms_norm = torch.nn.RMSNorm(self.in_features, eps, device="meta")
        self.rms_norm.weight = torch.nn.Parameter(gains, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        norm = self.rms_norm
        quantize_for = None if wants_gradient(x, norm.weight) else self.weight  # an Activation has no history
        return super().forward(
            rms_norm(autocast(x), norm.weight, cast(float, norm.eps), quantize_for=quantize_for)
        )
