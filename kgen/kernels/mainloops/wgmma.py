"""The specs of the two Hopper mainloops."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

from kgen.common.forks import cached_property
from kgen.formats import FP8_BLOCK, ceil_div, round_up
from kgen.jit.program import HOPPER
from kgen.kernels.mainloops.base import SM_REGISTERS, GemmSpec
from kgen.kernels.problem import FLOAT_BYTES, Problem
from kgen.kernels.routing import most_token_tiles


@dataclass(frozen=True)
class _Wgmma(GemmSpec):
    """What the Hopper mainloops share. templates/wgmma.cu explains the options."""

    warpgroups: int
    row_tiles: int
    columns: int
    split: int = 1
    pair: int = 1
    blocks: int = 1
    resident: int = 1  # blocks on an SM
    staging: int = 0

    template: ClassVar = "mainloops/wgmma.cu"
    ptx: ClassVar = ("hopper",)
    maps: ClassVar = True
    fused: ClassVar = False
    decodes: ClassVar[bool]

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.row_tiles

    @property
    def tokens(self) -> int:
        return self.columns if self.decodes else self.rows

    @property
    def channels(self) -> int:
        return self.rows if self.decodes else self.columns

    @property
    def cluster(self) -> int:
        return self.pair * self.split

    @property
    def cluster_channels(self) -> int:
        return self.pair * self.channels

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def decoding_threads(self) -> int:
        return 128 * self.warpgroups

    def grid(self, m: int, sms: int) -> int:
        """Unless K is split, blocks take tile after tile, so the card's worth is enough."""
        tiles = most_token_tiles(self.problem, m, self.tokens) * ceil_div(
            self.problem.n, self.cluster_channels
        )
        room = max(1, sms * self.resident // self.pair)
        return (tiles if self.split > 1 else min(tiles, room)) * self.cluster

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.blocks, self.blocks)

    @property
    def box_bytes(self) -> int:
        return gcd(self.blocks * self.problem.scheme.block_bytes, 128)

    @property
    def piece_columns(self) -> int:
        return gcd(self.columns, 32 if self.decodes else 64)

    @property
    def out_alignment(self) -> int:
        """The bytes that its epilogue stores at once."""
        n, size = self.problem.n, FLOAT_BYTES[self.problem.out_dtype]
        if self.split > 1:
            return 8 if n % 4 == 0 and size == 2 else size
        return size * gcd(n, 8 if self.staging else 1 if self.decodes else 2)

    @property
    def out_mapped(self) -> bool:
        return self.out_alignment == 16

    @property
    def pieces(self) -> int:
        return self.row_tiles * self.columns // self.piece_columns

    @property
    def stage_groups(self) -> int:
        problem = self.problem
        return (
            ceil_div(self.blocks * problem.scheme.block_k, problem.group_k) if problem.scheme.grouped else 0
        )

    @property
    def step_scales(self) -> int:
        return 0

    @property
    def step_atoms(self) -> int:
        return self.blocks * self.problem.scheme.fields // 2

    @cached_property
    def stage_atoms(self) -> int:
        """Few tokens go in deeper stages, to save barriers. Past two slabs, ptxas serializes the wgmmas."""
        return gcd(self.step_atoms, 2 if self.tokens <= 32 else 1)

    @property
    def _weight_stage_bytes(self) -> int:
        problem = self.problem
        return (
            self.channels
            * (self.blocks * problem.scheme.block_bytes + self.stage_groups * problem.group_bytes)
            + 16
        )

    @property
    def _token_stage_bytes(self) -> int:
        return self.stage_atoms * self.tokens * 128 + 4 * max(1, self.step_scales) + 16

    @property
    def _fixed_bytes(self) -> int:
        return (
            self.warpgroups * self.staging * self.piece_columns * 128
            + 4 * self.tokens
            + 8 * self.channels
            + self.problem.schedule_bytes
            + self.problem.scheme.decoder_bytes
            + 112
        )

    @property
    def _spare_bytes(self) -> int:
        """What is left once each ring has its first two stages."""
        rings = 2 * (self._weight_stage_bytes + self._token_stage_bytes)
        return self._shared_room(self.resident) - self._fixed_bytes - rings

    @cached_property
    def _stages(self) -> tuple[int, int]:
        """Shared memory goes to whichever ring holds less of K. Weights come from further away."""
        room = self._spare_bytes
        sizes, spans = (
            (self._weight_stage_bytes, self._token_stage_bytes),
            (self.step_atoms, self.stage_atoms),
        )
        useful = ceil_div(self.steps, self.split) * self.step_atoms if self.split > 1 else 1 << 20
        limits = [max(2, min(24, ceil_div(useful, span))) for span in spans]
        stages = [2, 2]
        depths = (  # of each ring, before each stage that it could gain
            (held * spans[ring] * (3, 4)[ring], ring)
            for ring in (0, 1)
            for held in range(1, limits[ring] - 1)
        )
        for _, ring in sorted(depths):
            if sizes[ring] <= room:
                stages[ring] += 1
                room -= sizes[ring]
        return stages[0], stages[1]

    @property
    def weight_stages(self) -> int:
        return self._stages[0]

    @property
    def token_stages(self) -> int:
        return self._stages[1]

    @property
    def shared_bytes(self) -> int:
        rings = self.weight_stages * self._weight_stage_bytes + self.token_stages * self._token_stage_bytes
        return rings + self._fixed_bytes

    @property
    def launch_registers(self) -> int:
        return min(248, SM_REGISTERS // (self.threads * self.resident) // 8 * 8)

    @property
    def producer_registers(self) -> int:
        """The producers give up registers only where the consumers need them."""
        if self.registers <= self.launch_registers:
            return self.launch_registers
        return 40 if self.registers <= self._left_by(40) else 32

    def _left_by(self, producer_registers: int) -> int:
        pool = self.launch_registers * (self.warpgroups + 1) - producer_registers
        return min(248, pool // self.warpgroups // 8 * 8)

    @property
    def consumer_registers(self) -> int:
        return self._left_by(self.producer_registers)

    @property
    def registers(self) -> int:
        """What a consumer needs so as not to spill."""
        raise NotImplementedError

    def fault(self) -> str | None:
        """Why this specialization cannot be built, if it cannot."""
        problem = self.problem
        if not serves_wgmma(problem):
            return "wgmma needs sm_90a, and weights and scales in a layout that it can copy"
        if min(self.warpgroups, self.row_tiles, self.columns, self.cluster, self.blocks, self.resident) < 1:
            return "its sizes must be positive"
        if self.columns % (16 if problem.operand == "i8" and self.columns > 32 else 8):
            return "wgmma has no such width"
        if max(self.rows, self.columns) > 256:
            return "a copy is at most 256 rows high"
        if (
            self.pair not in (1, 2)
            or not 1 <= self.split <= min(8, self.steps)
            or min(self.pair, self.split) > 1
        ):
            return "a cluster is a pair, or up to 8 blocks with a step of K each"
        if self.tokens % (8 * self.pair):
            return "each block of a pair must fetch whole groups of 8 tokens"
        if self.staging and not (can_stage(problem) and self.split == 1 and self.piece_columns >= 16):
            return "only whole pieces of 16-bit output can be staged"
        if not 0 <= self.staging <= self.pieces:
            return "its staging is out of range"
        if self.registers > self.consumer_registers or self._spare_bytes < 0:
            return "it needs more registers or shared memory than an SM has"
        if self.columns // 2 + 32 > self.launch_registers:
            return "ptxas wants one wgmma to fit the registers that a thread is launched with"
        if self.split > 1 and not self._sums_fit():
            return "its rings are too small to hold its sums for the cluster"
        return self._schedule_fault(self.tokens)

    def _sums_fit(self) -> bool:
        sums = 4 * self.tokens * (self.channels + 8)
        weights = self.weight_stages * self.channels * self.blocks * self.problem.scheme.block_bytes
        return sums <= weights + self.token_stages * self.stage_atoms * self.tokens * 128


@dataclass(frozen=True)
class WgmmaRsSpec(_Wgmma):
    """wgmma with weights decoded in registers."""

    mainloop: ClassVar = "wgmma_rs"
    decodes: ClassVar = True

    @property
    def batch_fields(self) -> int:
        long_enough = self.row_tiles * self.columns * self.resident >= 128  # two blocks cover for each other
        return 1 if long_enough or self.step_atoms % 2 else 2

    @property
    def registers(self) -> int:
        tile = self.columns // 2 + 16 * self.batch_fields + self.problem.scheme.block_bytes // 8
        # Experts of 8-bit weights with 8-byte groups spill without a wider margin.
        crowded = self.problem.ragged and self.problem.scheme.bits == 8 and self.problem.group_bytes >= 8
        return 32 + self.row_tiles * (tile + 2 * self.problem.group_bytes) + 8 * crowded

    def fault(self) -> str | None:
        if self.problem.scheme.decoder == "bytes":
            return "weights that need no decoding belong to the shared-memory mainloop"
        return super().fault()


@dataclass(frozen=True)
class WgmmaSsSpec(_Wgmma):
    """wgmma with both operands in shared memory."""

    mainloop: ClassVar = "wgmma_ss"
    decodes: ClassVar = False

    @property
    def run_columns(self) -> int:
        return gcd(self.columns, FP8_BLOCK)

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
    def registers(self) -> int:
        sums = 28 + self.row_tiles * self.columns // 2
        if not self.problem.group_k:
            # The epilogue scales a piece at a time, and may carry it out in several narrow units.
            return (
                sums + 8 * (self.piece_columns == 64) + 8 * (self.problem.ragged and self.problem.n % 8 > 0)
            )
        runs = self.columns // self.run_columns
        return sums + self.columns // 2 + 3 * runs + 4 * self.problem.ragged

    @property
    def _producers_spill(self) -> bool:
        """Looking up experts' tiles beside FP8 scales takes the most registers that producers ever need."""
        problem = self.problem
        if not (problem.ragged and problem.group_k):
            return False
        by_channel, paired = problem.format.weight_scale != "block", self.pair > 1
        if by_channel and paired and self.steps == 1:
            return self.producer_registers <= 40
        return (by_channel or paired) and self.producer_registers < 40

    def fault(self) -> str | None:
        if self.problem.scheme.decoder != "bytes" or self.blocks != 1:
            return "it takes weights that need no decoding, one block to a step"
        if self._producers_spill:
            return "it leaves its producers too few registers"
        return super().fault()


def serves_wgmma(problem: Problem) -> bool:
    plain = problem.storage in ("packed", "rows") and problem.scale_rows == FP8_BLOCK and not problem.exact
    return problem.arch == HOPPER and plain


def can_stage(problem: Problem) -> bool:
    return FLOAT_BYTES[problem.out_dtype] == 2
