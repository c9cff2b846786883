"""What the two Hopper mainloops share: which blocks can be built, their cost, and their launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import ClassVar

from kgen.common.sizes import FLOAT_BYTES, ceil_div
from kgen.jit.program import HOPPER, TYPICAL_SMS
from kgen.jit.structs import Field, Struct
from kgen.kernels.mainloops.base import Describe, Maps, Spec, edges
from kgen.kernels.mainloops.wgmma_block import WgmmaBlock
from kgen.kernels.mainloops.work import CYCLES, Counts, Pipeline, Work
from kgen.kernels.problem import Problem
from kgen.kernels.routing import busiest, likely_token_tiles, most_token_tiles

_SPLITS = (2, 3, 4, 6, 7)


@dataclass(frozen=True)
class WgmmaSpec(WgmmaBlock):
    template: ClassVar = "mainloops/wgmma.cu"
    ptx: ClassVar = ("hopper",)
    maps: ClassVar = Struct(
        "TensorMaps",
        Field("TensorMap", "weight_maps", "an operand's whole box, and then its short one", length=2),
        Field("TensorMap", "token_maps", length=2),
        Field("TensorMap", "out_map"),
    )

    def fault(self) -> str | None:
        problem = self.problem
        if not self.serves(problem):
            return f"{self.mainloop} does not serve this format, or this is not sm_90a"
        if min(self.warpgroups, self.row_tiles, self.columns, self.cluster, self.blocks, self.resident) < 1:
            return "its sizes must be positive"
        if self.mma_columns % (16 if problem.operand == "i8" and self.mma_columns > 32 else 8):
            return "wgmma has no such width"
        if self._out_columns % 8:
            return "each part of its weights must fill whole swizzle atoms"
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
        if self.staging and not (self._can_stage and self.split == 1):
            return "only whole pieces of 16-bit output can be staged"
        if not 0 <= self.staging <= self.pieces:
            return "its staging is out of range"
        if self.registers > self.consumer_registers or self._spare_bytes < 0:
            return "it needs more registers or shared memory than an SM has"
        if self.columns // 2 + 32 > self.launch_registers:
            return "ptxas wants one wgmma to fit the registers that a thread is launched with"
        if self.split > 1 and not self._partials_fit():
            return "its rings are too small to hold its partials for the cluster"
        return super().fault()

    def _partials_fit(self) -> bool:
        weights = self.weight_stages * self.channels * self.blocks * self.problem.weights.block_bytes
        return self._partial_bytes <= weights + self.token_stages * self.stage_atoms * self.tokens * 128

    @property
    def _can_stage(self) -> bool:
        """Each of a warpgroup's warps lays down four 8 x 8 matrices at a time."""
        return FLOAT_BYTES[self.problem.out_dtype] == 2 and self._piece_rows * self.piece_columns >= 4 * 256

    def for_problem(self, problem: Problem) -> Spec:
        moved = replace(self, layer=problem)
        return replace(moved, staging=min(self.staging, moved.pieces) if moved._can_stage else 0)

    @classmethod
    def serves(cls, problem: Problem) -> bool:
        weights = problem.weights
        if problem.gated and problem.out_n % 4 and weights.grouped:
            return False  # a bulk copy could not start at the second part's groups
        return problem.arch == HOPPER and weights.tma_ready and weights.decodes == cls.decodes

    @classmethod
    def tiles(cls, problem: Problem, tokens: int) -> Iterator[WgmmaSpec]:
        """The shapes of tile for this many tokens of one expert."""
        raise NotImplementedError

    @classmethod
    def candidates(cls, problem: Problem, m: int, alone: bool) -> Iterator[Spec]:
        return (spec for tile in cls.tiles(problem, busiest(problem, m)) for spec in tile._schedules(m))

    def _schedules(self, m: int) -> Iterator[Spec]:
        """The ways to spread one shape of tile over the card."""
        problem, sms = self.problem, TYPICAL_SMS[HOPPER]
        tiles = likely_token_tiles(problem, m, self.tokens) * ceil_div(problem.n, self.channels)
        # Staging in rounds leaves more shared memory to the rings, which only wide tiles are short of.
        rounds = (1,) if self.columns <= 64 else (1, 2) if self.decodes else (1, 2, 4)
        stagings = sorted({ceil_div(self.pieces, count) for count in rounds}) if self._can_stage else [0]
        clusters = [(1, 1, staging) for staging in stagings]
        clusters += [(1, 2, staging) for staging in stagings if self.tokens >= 128 and m > 128]
        clusters += [(split, 1, 0) for split in _SPLITS if tiles * split <= 2 * sms]
        tile = partial(type(self), problem, self.warpgroups, self.row_tiles, self.columns, blocks=self.blocks)
        for (split, pair, staging), resident in product(clusters, (1, 2)):
            yield tile(split=split, pair=pair, resident=resident, staging=staging)

    def edge_ks(self, longest: int) -> dict[str, int]:
        step = self.blocks * self.problem.weights.block_k
        return edges((self.split - 1) * step, step, self.split * self.weight_stages * step)

    def count(self, work: Work, resources: Counts, steps: Counts) -> None:
        rows, blocks, sms, waves, share, decode, tensor = work
        problem = self.problem
        own_steps = ceil_div(self.steps, self.split)
        atoms = own_steps * self.step_atoms
        instructions = 4 * atoms * self.row_tiles  # wgmmas that one warpgroup issues
        tile = self.rows * self.columns / 16384
        stored = tile * rows / self.tokens
        promoted = self.promotes and not self.decodes  # or else it counts as decoding
        resources["latency"] = waves * own_steps / (self.weight_stages - 1) * 0.8
        resources["token_latency"] = waves * atoms / self.stage_atoms / (self.token_stages - 1) * 0.5
        resources["issue"] = share * instructions * self.warpgroups * 24 / CYCLES
        resources["one_warpgroup"] = waves * (
            instructions * 24 / CYCLES + (decode + tensor * promoted) / self.warpgroups
        )
        steps["barriers"] = waves * own_steps * 20 / CYCLES
        steps["iterations"] = share * own_steps / self.weight_stages * 0.1
        steps["serial_work"] = waves * (decode + tensor) / self.warpgroups
        steps["promotion"] = share * promoted * (tensor + atoms * self.row_tiles * 64 / CYCLES) / 10
        steps["staged_output"] = share * tile * (bool(self.staging) + (self.own_slices - 1) / 2)
        steps["narrow_pieces"] = share * tile * bool(self.staging) * 16 / self.piece_columns
        steps["slow_stores"] = share * stored * (self.split == 1 and (not self.staging or problem.out_n % 2))
        steps["gathered_output"] = share * stored * (self.split > 1) * (1 + self.own_slices) / 2
        steps["staging"] = float(bool(self.staging))
        steps["split"] = waves * (self.split > 1) * 0.5
        steps["wide_split"] = waves * (self.split - 1) * 0.1
        steps["pair"] = (self.pair - 1) * 0.3
        # A grid that fits the card once may still land two blocks on an SM.
        steps["shared_steps"] = own_steps * 0.02 * (self.resident > 1 and blocks <= sms)

    @property
    def pipeline(self) -> Pipeline:
        rounds = ceil_div(self.steps, self.split)
        used = self.problem.blocks / (rounds * self.split * self.blocks)
        return Pipeline(rounds, self.token_stages, min(rounds, self.weight_stages) * self.blocks, used)

    def grid(self, m: int, sms: int) -> int:
        """Unless K is split, blocks take tile after tile, so the card's worth is enough."""
        tiles = most_token_tiles(self.problem, m, self.tokens) * ceil_div(
            self.problem.n, self.cluster_channels
        )
        room = max(1, sms * self.resident // self.pair)
        return (tiles if self.split > 1 else min(tiles, room)) * self.cluster

    def tensor_maps(self, describe: Describe, m: int) -> tuple[int, Maps | None]:
        """Each operand has a whole box, and a short one for the tile at its edge."""
        problem, share, pack = self.problem, self.tokens // self.pair, self.maps.pack
        short_tokens = busiest(problem, m) % share  # an expert whose last tile is taller takes the whole box
        weights = problem.n * (problem.experts or 1), problem.weight_row_bytes, problem.weight_row_bytes
        channels, short_channels, box_bytes = (
            self.out_channels,
            problem.out_n % self.out_channels,
            self.box_bytes,
        )
        token_bytes, out_bytes, mapped = problem.operand_row_bytes, 2 * problem.out_n, self.out_mapped
        piece = (self.piece_columns, 2 * self._piece_rows) if self.decodes else (64, 2 * self.piece_columns)

        @lru_cache(maxsize=2)  # a model's tensors come back to the same addresses
        def maps(w: int, x: int, pitch: int, out: int, out_pitch: int) -> bytes:
            return pack(
                describe(w, *weights, channels, box_bytes),
                describe(w, *weights, short_channels, box_bytes) if short_channels else b"",
                describe(x, m, token_bytes, pitch, share, 128),
                describe(x, m, token_bytes, pitch, short_tokens, 128) if short_tokens else b"",
                describe(out, m, out_bytes, 2 * out_pitch, *piece) if mapped else b"",
            )

        return short_tokens, maps


def token_tiles(problem: Problem, sizes: tuple[int, ...], m: int) -> list[int]:
    """The sizes that cover `m` most tightly with each sensible number of tiles."""
    sizes = tuple(size for size in sizes if problem.tile_tokens_divide % size == 0)
    if not sizes:
        return []
    counts = range(ceil_div(m, sizes[-1]), max(1, ceil_div(m, 64 if m <= 512 else 128)) + 1)
    if m > 8 * sizes[-1]:  # with this many tiles the last one matters little
        return [size for size in sizes if size >= 128]
    return sorted({next(size for size in sizes if size * count >= m) for count in counts})
