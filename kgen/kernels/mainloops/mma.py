"""The spec of the mma.sync mainloop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from kgen.common.forks import cached_property
from kgen.formats import SEGMENT_BYTES, ceil_div, round_up
from kgen.jit.program import SHARED_BYTES
from kgen.kernels.mainloops.base import RESERVED_SHARED_BYTES, SM_REGISTERS, GemmSpec
from kgen.kernels.problem import FLOAT_BYTES
from kgen.kernels.routing import most_token_tiles

BY_BLOCK, BY_WARP = 1, 2  # values of `fused`
_MOST_REGISTERS = 248


@dataclass(frozen=True)
class MmaSpec(GemmSpec):
    """mma.sync, with weights streamed through registers. templates/mma.cu explains the options."""

    tokens: int
    row_tiles: int
    warps_n: int
    warps_k: int
    depth: int
    fused: int = 0  # who makes operands of the tokens: an earlier kernel, if any; each block; or each warp

    mainloop: ClassVar = "mma"
    template: ClassVar = "mainloops/mma.cu"
    ptx: ClassVar = ("mma",)
    maps: ClassVar = False
    cluster: ClassVar = 1
    split: ClassVar = 1
    staging: ClassVar = 0

    @property
    def channels(self) -> int:
        return 16 * self.row_tiles * self.warps_n

    @property
    def cluster_channels(self) -> int:
        return self.channels

    @property
    def threads(self) -> int:
        return 32 * self.warps_n * self.warps_k

    @property
    def decoding_threads(self) -> int:
        return self.threads

    def grid(self, m: int, sms: int) -> int:
        return most_token_tiles(self.problem, m, self.tokens) * ceil_div(self.problem.n, self.channels)

    @property
    def out_alignment(self) -> int:
        return FLOAT_BYTES[self.problem.out_dtype]

    @property
    def staged(self) -> bool:
        return self.fused != BY_WARP

    @property
    def token_producer(self) -> str:
        """A file of templates/tokens."""
        preparation = self.problem.preparation
        return ("copy", str(preparation), "expand_own" if preparation else "own")[self.fused]

    @property
    def expand_depth(self) -> int:
        return min(4, ceil_div(self.tokens * self.problem.blocks * 4, self.threads))

    @cached_property
    def stages(self) -> int:
        """All of K at once if two blocks still fit on an SM, and otherwise a ring."""
        one_lap = self.problem.blocks <= self.depth * self.warps_k
        if self.fused or one_lap or self._shared_bytes(1) <= min(self._shared_room(2), 80 << 10):
            return 1
        return 3 if self._shared_bytes(3) <= self._shared_room(2) else 2

    def _shared_bytes(self, stages: int) -> int:
        problem = self.problem
        blocks = problem.blocks if stages == 1 else self.depth * self.warps_k
        operands = stages * (self.staged * blocks * problem.scheme.fields * SEGMENT_BYTES + 64)
        sums = 4 * self.warps_k * (self.channels + 4)
        scales = 4 * (problem.groups if problem.tokens_grouped else 1)
        fixed = self.threads // 8 + 16 + problem.schedule_bytes + problem.scheme.decoder_bytes
        return self.tokens * (operands + sums + scales) + fixed

    @property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.stages)

    @cached_property
    def registers(self) -> int:
        """What a thread needs so as not to spill, with a margin."""
        problem, octets = self.problem, ceil_div(self.tokens, 8)
        runs = ceil_div(problem.scheme.block_k, problem.group_k) if problem.group_k else 0
        row_words = problem.scheme.block_bytes // 16 + runs * problem.group_bytes // 4
        # ptxas starts to decode a whole block at once, so that it can reload its registers sooner.
        started = 2.5 if problem.scheme.decoder == "codebook" else 0.75 if problem.group_k else 0
        gathering = {"bytes": self.depth + 3, "bitnet": 2}.get(problem.storage, 0)  # narrow loads' addresses
        ring = int((self.depth + started + gathering) * 2 * self.row_tiles * row_words)
        sums = 4 * self.row_tiles * octets * (2 if problem.group_k else 1)
        working = (12 if problem.group_k else 7) * (octets + self.row_tiles) + 12 * (octets // 2)
        base = 24 + 10 * (problem.scheme.bits < 4) + 20 * (problem.k % 128 != 0)  # the last for tail guards
        base += 12 * bool(problem.experts)  # an expert's addresses are not constants
        if self.arch == "sm_100" and problem.operand == "e4m3":  # ptxas widens the operands to 16 bits
            working += 8 * self.row_tiles
        working += 8 * (problem.tokens_grouped and octets > 2)  # the tokens' scales
        if problem.format.scheme == "w8a8" and octets > 2:  # with nothing to decode, ptxas reads far ahead
            working += 25 * self.depth
        if not self.staged:
            ring += 8 + (4 * self.depth + 10) * octets if problem.preparation else 14 * octets
        if problem.scheme.bits == 3:  # its many scales to a block are all unpacked at once
            ring += 2 * self.row_tiles * runs + 8 * (self.arch == "sm_100")
        short = problem.blocks <= 2 * self.warps_k  # with hardly a loop, ptxas overlaps the blocks further
        if short and (problem.group_k or (problem.borrowed and octets > 2)):
            working += 4 * octets
        total = base + ring + max(sums + working, 26 * (self.fused == BY_BLOCK))
        smallest = octets == self.row_tiles == self.depth == 1  # fits in every format, if with no margin
        return min(total, _MOST_REGISTERS) if smallest else total

    @property
    def resident(self) -> int:
        """The blocks that fit on an SM. The next kernel's can start early only if two do."""
        # Each quarter of an SM holds whole warps, whose registers come in eights.
        warps = 4 * (SM_REGISTERS // 4 // (32 * round_up(self.registers, 8)))
        memory = SHARED_BYTES[self.arch] + RESERVED_SHARED_BYTES
        by_memory = memory // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return min(min(warps, 48) // (self.threads // 32), by_memory, 8)

    def fault(self) -> str | None:
        """Why this specialization cannot be built, if it cannot."""
        problem = self.problem
        if min(self.tokens, self.row_tiles, self.warps_n, self.warps_k, self.depth) < 1:
            return "its sizes must be positive"
        if self.threads % self.channels or not self.tokens <= self.threads <= 1024:
            return "its threads must be a multiple of its channels, at least its tokens and at most 1024"
        if self.fused not in (0, BY_BLOCK, BY_WARP):
            return "it is fused by block, by warp or not at all"
        if self.fused == BY_WARP and problem.preparation == "quantize":
            return "a warp cannot find a token's scale alone"
        if self.fused == BY_BLOCK and problem.preparation is None:
            return f"{problem.format.scheme} has no preparation to fuse"
        if self.fused == BY_WARP and problem.operand_row_bytes % 16:
            return "a warp loads its own tokens only in whole chunks of 16 bytes"
        if self.fused and problem.preparation == "quantize" and self.threads // 32 % self.tokens:
            return "each token that it quantizes needs whole warps"
        if self.registers > _MOST_REGISTERS or self.resident < 1:
            return "it needs more registers or shared memory than an SM has"
        return self._schedule_fault(self.tokens)
