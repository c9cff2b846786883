"""The Hopper mainloop for weights that need decoding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from kgen.kernels.mainloops.wgmma import WgmmaSpec, token_tiles
from kgen.kernels.problem import Problem

_TOKENS = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)


@dataclass(frozen=True)
class WgmmaRsSpec(WgmmaSpec):
    """wgmma with weights decoded in registers."""

    mainloop: ClassVar = "wgmma_rs"
    decodes: ClassVar = True

    @property
    def batch_fields(self) -> int:
        long_enough = self.row_tiles * self.columns * self.resident >= 128  # two blocks cover for each other
        return 1 if long_enough or self.step_atoms % 2 else 2

    @property
    def own_registers(self) -> int:
        problem, weights = self.problem, self.problem.weights
        tile = self.columns // 2 + 16 * self.batch_fields + weights.block_bytes // 8 + 2 * weights.group_bytes
        # These spill without a wider margin, at some shapes.
        crowded = weights.bits == 8 and weights.group_bytes >= 8
        crowded |= problem.operand == "f16" and self.warpgroups == 3
        gathers_pairs = problem.gated and self.split > 1 and self.row_tiles > 1
        return 32 + self.row_tiles * tile + 8 * (problem.ragged and crowded) + 32 * gathers_pairs

    @classmethod
    def serves(cls, problem: Problem) -> bool:
        """It scales decoded weights, which only 16-bit ones can be."""
        scalable = problem.weights.grouped and not problem.activations.quantized
        return super().serves(problem) and (scalable or not problem.group_k)

    @classmethod
    def tiles(cls, problem: Problem, tokens: int) -> Iterator[WgmmaSpec]:
        deepest = min(problem.blocks, (512 if tokens <= 256 else 256) // problem.weights.block_k)
        depths = [depth for depth in (1, 2, 4) if depth <= max(1, deepest)]
        stacks = [(1, 1), (2, 1), (3, 1), (4, 1) if tokens <= 128 else (2, 2)]
        for stack, columns, depth in product(stacks, token_tiles(problem, _TOKENS, tokens), depths):
            yield cls(problem, *stack, columns, blocks=depth)
