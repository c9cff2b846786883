"""One block of a Hopper mainloop: its tile, and how it spends shared memory and registers."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

from kgen.common.forks import cached_property
from kgen.common.sizes import FLOAT_BYTES, ceil_div
from kgen.kernels.mainloops.base import SM_REGISTERS, Spec


@dataclass(frozen=True)
class WgmmaBlock(Spec):
    """templates/mainloops/wgmma.cu explains the options."""

    warpgroups: int
    row_tiles: int
    columns: int
    split: int = 1  # split-K
    pair: int = 1  # multicast
    blocks: int = 1
    resident: int = 1  # blocks per SM
    staging: int = 0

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
    def mma_columns(self) -> int:
        """The width of one wgmma."""
        return self.columns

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

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.blocks, self.blocks)

    @cached_property
    def own_slices(self) -> int:
        """The slices of K that one block accumulates apart."""
        return max(1, self.slices.number // self.split) if self.slices else 1

    @property
    def keeps_order(self) -> bool:
        """Slices must be whole steps, and the blocks of a cluster must take as many each."""
        if not (slices := self.slices):
            return True
        return slices.number % self.split == 0 and (slices.number == 1 or slices.blocks % self.blocks == 0)

    @cached_property
    def held_totals(self) -> int:
        """Without split-K, the registers that keep earlier slices' totals. The rest are in shared memory."""
        if self.own_slices == 1 or self.split > 1:
            return 0
        return min(
            self.row_tiles * self.columns // 2, max(0, self._left_by(40) - self.own_registers) // 4 * 4
        )

    @property
    def _earlier_slices_bytes(self) -> int:
        if self.own_slices == 1 or self.split > 1:
            return (self.own_slices - 1) * self._partial_bytes
        totals = 4 * self.rows * self.columns - 4 * self.held_totals * self.decoding_threads
        return max(0, totals - self._staging_bytes // self.warpgroups // 2048 * 2048 * self.warpgroups)

    @property
    def _partial_bytes(self) -> int:
        return 4 * self.tokens * (self.channels + 8)

    @property
    def _staging_bytes(self) -> int:
        return self.warpgroups * self.staging * self.piece_columns * self._piece_rows * 2

    @property
    def box_bytes(self) -> int:
        return gcd(self.blocks * self.problem.weights.block_bytes, 128)

    @property
    def out_channels(self) -> int:
        return self.channels // self.problem.epilogue.parts

    @property
    def _out_columns(self) -> int:
        return self.columns if self.decodes else self.out_channels

    @property
    def _piece_rows(self) -> int:
        return 64 // self.problem.epilogue.parts if self.decodes else 64

    @property
    def piece_columns(self) -> int:
        return gcd(self._out_columns, 32 if self.decodes else 64)

    @property
    def out_alignment(self) -> int:
        """The bytes that its epilogue stores at once."""
        n, size = self.problem.out_n, FLOAT_BYTES[self.problem.out_dtype]
        if self.split > 1:
            return 8 if n % 4 == 0 and size == 2 else size
        return size * gcd(n, 8 if self.staging else 1 if self.decodes else 2)

    @property
    def out_mapped(self) -> bool:
        return self.out_alignment == 16

    @property
    def pieces(self) -> int:
        return self.row_tiles * self._out_columns // self.piece_columns

    @property
    def stage_groups(self) -> int:
        problem = self.problem
        return (
            ceil_div(self.blocks * problem.weights.block_k, problem.group_k) if problem.weights.grouped else 0
        )

    @property
    def step_scales(self) -> int:
        return 0

    @property
    def step_atoms(self) -> int:
        return self.blocks * self.problem.weights.fields // 2

    @cached_property
    def stage_atoms(self) -> int:
        """Few tokens go in deeper stages, to save barriers. Past two atoms, ptxas serializes the wgmmas."""
        return gcd(self.step_atoms, 2 if self.tokens <= 32 else 1)

    @property
    def _weight_stage_bytes(self) -> int:
        problem = self.problem
        return (
            self.channels
            * (self.blocks * problem.weights.block_bytes + self.stage_groups * problem.weights.group_bytes)
            + 16
        )

    @property
    def _token_stage_bytes(self) -> int:
        return self.stage_atoms * self.tokens * 128 + 4 * max(1, self.step_scales) + 16

    @property
    def _fixed_bytes(self) -> int:
        return (
            self._staging_bytes
            + self._earlier_slices_bytes
            + 4 * self.tokens
            + 8 * self.channels
            + self.problem.schedule_bytes
            + self.problem.weights.decoder_bytes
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
        return self.own_registers + self.held_totals

    @property
    def own_registers(self) -> int:
        """Those of one slice's mainloop, and of the epilogue."""
        raise NotImplementedError
