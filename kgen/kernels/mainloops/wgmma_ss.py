"""The Hopper mainloop for weights that the tensor cores take as they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import ClassVar

from kgen.common.forks import cached_property
from kgen.common.sizes import ceil_div, round_up
from kgen.formats.activations.e4m3 import FP8_BLOCK
from kgen.kernels.mainloops.order import WGMMA_FP8, WGMMA_ROWS, Order, slices_of
from kgen.kernels.mainloops.wgmma import WgmmaSpec, token_tiles
from kgen.kernels.problem import Problem

_CHANNELS = (32, 48, 64, 96, 112, 128, 192, 256)
_STACKS = {64: (1, 1), 128: (2, 1), 192: (3, 1), 256: (2, 2)}  # by tokens: warpgroups and row tiles


@dataclass(frozen=True)
class WgmmaSsSpec(WgmmaSpec):
    """wgmma with both operands in shared memory."""

    mainloop: ClassVar = "wgmma_ss"
    decodes: ClassVar = False

    @classmethod
    def fixed_order(cls, problem: Problem) -> Order:
        return Order(WGMMA_FP8, problem.group_k, slices_of(problem, WGMMA_ROWS))

    @property
    def run_columns(self) -> int:
        return gcd(self.out_channels, _rows_under_one_scale(self.problem))

    @cached_property
    def _stages(self) -> tuple[int, int]:
        """Both operands share one ring."""
        spare = self._spare_bytes // (self._weight_stage_bytes + self._token_stage_bytes)
        stages = max(2, min(2 + spare, 24, ceil_div(self.steps, self.split) if self.split > 1 else 24))
        return stages, stages

    @property
    def step_scales(self) -> int:
        return round_up(self.tokens + 4 + self.columns // self.run_columns, 4) if self.problem.group_k else 0

    @property
    def own_registers(self) -> int:
        accumulators = 28 + self.row_tiles * self.columns // 2
        if not self.problem.group_k:
            # The epilogue scales a piece at a time, and may carry it out in several narrow units.
            return (
                accumulators
                + 8 * (self.piece_columns == 64)
                + 8 * (self.problem.ragged and self.problem.out_n % 8 > 0)
            )
        runs = self.columns // self.run_columns
        return accumulators + self.columns // 2 + 3 * runs + 4 * self.problem.ragged

    @property
    def _producers_spill(self) -> bool:
        """Looking up experts' tiles beside FP8 scales takes the most registers that producers ever need."""
        problem = self.problem
        if not (problem.ragged and problem.group_k):
            return False
        by_channel, paired = problem.weights.scales_channels, self.pair > 1
        if by_channel and paired and self.steps == 1:
            return self.producer_registers <= 40
        return (by_channel or paired) and self.producer_registers < 40

    def fault(self) -> str | None:
        if self.blocks != 1:
            return "it takes one block to a step"
        if self.problem.gated and self.out_channels % 16:
            return "each half of a gated tile must be wide enough to stage"
        if self._producers_spill:
            return "it leaves its producers too few registers"
        return super().fault()

    @classmethod
    def serves(cls, problem: Problem) -> bool:
        """Its scales travel with the tokens, so they must be few, and for a step each."""
        weights = problem.weights
        one_atom = weights.block_bytes == 128 and problem.activations.operand_bytes == 1
        return (
            super().serves(problem)
            and one_atom
            and not weights.grouped
            and _rows_under_one_scale(problem) >= 8
        )

    @classmethod
    def tiles(cls, problem: Problem, tokens: int) -> Iterator[WgmmaSpec]:
        for height, channels in product(token_tiles(problem, tuple(_STACKS), tokens), _CHANNELS):
            if tokens <= 256 or channels >= 96:
                yield cls(problem, *_STACKS[height], channels)


def _rows_under_one_scale(problem: Problem) -> int:
    """Counted from the start of each part of the weight. The second may start inside a block of scales."""
    inside = problem.gated and problem.group_k and not problem.weights.scales_channels
    return gcd(FP8_BLOCK, problem.out_n) if inside else FP8_BLOCK
