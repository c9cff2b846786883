"""w1a16: a sign for each weight and a scale for each group, against 16-bit tokens."""

from __future__ import annotations

from kgen.common.lazy import torch
from kgen.formats.parts import Tensors
from kgen.formats.weights.grouped import group_means
from kgen.formats.weights.levels import LevelFormat


class W1A16(LevelFormat):
    """An integer zero point would spend one of the two levels on zero, so there is none."""

    name, bits = "w1a16", 1
    options = {"group_size": (128, 32, 64, None)}
    levels = (-1.0, 1.0)
    decoder = "formats/decoders/binary.cuh"
    decode_instructions = 3.5

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        """The mean magnitude is the least-squares scale, and keeps a binary weight as it is."""
        return {"codes": rows >= 0, "scales": group_means(rows.abs(), self.group_size or rows.shape[1])}
