"""BitNet's layer that normalizes its own input."""

from __future__ import annotations

import torch

from kgen.nn import Linear
from kgen.weight import Weight


class NormedLinear(Linear):
    def __init__(self, w: Weight, bias: torch.Tensor | None, gains: torch.Tensor, eps: float) -> None:
        super().__init__(w, bias)
        self.rms_norm = torch.nn.RMSNorm(self.in_features, eps, device="meta")
        self.rms_norm.weight = torch.nn.Parameter(gains, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(self.rms_norm(x))
