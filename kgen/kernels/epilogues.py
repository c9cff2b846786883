"""What becomes of a scaled and biased accumulator before it is rounded and stored."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from kgen.common.lazy import torch


@dataclass(frozen=True)
class Epilogue:
    """Its template defines `Epilogue`, which every store path applies. This one changes nothing."""

    template: ClassVar[str | Path] = "epilogues/identity.cuh"
    label: ClassVar[str] = ""  # for its kernels' names

    def out_channels(self, n: int) -> int:
        return n

    def reference(self, biased: torch.Tensor) -> torch.Tensor:
        """float32 [..., N] to [..., out_channels]."""
        return biased


IDENTITY = Epilogue()
