"""The prologue that looks 4-bit codes up in their codebook."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kgen.common.sizes import ceil_div, round_up
from kgen.jit.structs import Field, Struct
from kgen.kernels.problem import Problem
from kgen.kernels.prologues.base import Prologue, Site, Step


@dataclass(frozen=True)
class ExpandSpec(Prologue):
    """Packed 4-bit codes to int8."""

    k: int

    template: ClassVar = "prologues/expand.cu"
    params = Struct(
        "Params",
        Field("const u8*", "x"),
        Field("i64", "x_pitch"),
        Field("const i8*", "codebook"),
        Field("u8*", "out"),
        Field("i64", "m"),
    )
    threads: ClassVar = 128
    shared_bytes: ClassVar = 0

    @classmethod
    def of(cls, problem: Problem) -> ExpandSpec:
        return cls(problem.arch, problem.k)

    @property
    def name(self) -> str:
        return f"kgen_expand_{self.k}"

    @property
    def _row_chunks(self) -> int:
        return 4 * ceil_div(self.k, 128)

    @property
    def rows(self) -> int:
        return max(1, 2 * self.threads // self._row_chunks)

    @property
    def expand_depth(self) -> int:
        return min(4, ceil_div(self.rows * self._row_chunks, self.threads))

    def out_pitch(self, k: int) -> int:
        return round_up(self.k, 128)

    def step(self, site: Site) -> Step:
        launch, pack = site.launch, self.params.pack
        rows, blocks = site.rows, ceil_div(site.rows, self.rows)

        def run(
            x: int, pitch: int, scales: bytes, out: int, out_scales: int, given: Mapping[str, Any]
        ) -> bytes:
            launch(blocks, 1, pack(x, pitch, given["token_codebook"], out, rows))
            return scales

        return run
