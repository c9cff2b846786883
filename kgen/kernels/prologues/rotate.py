"""The prologue that rotates floats and rounds them to a codebook."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, cast

from kgen.common.sizes import FLOAT_BYTES, ceil_div, next_power_of_two, round_up
from kgen.formats.activations.rotated import RotatedActivations
from kgen.jit.structs import Field, Struct
from kgen.kernels.problem import Problem
from kgen.kernels.prologues.base import Prologue, Site, Step


@dataclass(frozen=True)
class RotateSpec(Prologue):
    """Floats to packed 4-bit codes, through w4a4's rotation."""

    k: int
    hadamard: int
    dtype: str
    index: str = "int"  # the permutation's type: "int" or "i64"

    template: ClassVar = "prologues/rotate.cu"
    writes_scales: ClassVar = True
    params = Struct(
        "Params",
        Field("const u8*", "x"),
        Field("i64", "x_pitch"),
        Field("const Index*", "permutation"),
        Field("const i8*", "signs"),
        Field("const float*", "boundaries"),
        Field("u8*", "out", "rows are padded to 16 bytes"),
        Field("float*", "norms"),
        Field("float", "eps"),
        Field("float", "gain"),
    )
    blocks_per_sm: ClassVar = 2

    @classmethod
    def of(cls, problem: Problem) -> RotateSpec:
        size = cast(RotatedActivations, problem.activations).hadamard_size(problem.k)
        return cls(problem.arch, problem.k, size, problem.dtype)

    @property
    def name(self) -> str:
        return f"kgen_rotate_{self.dtype}_{self.k}_h{self.hadamard}"

    @property
    def threads(self) -> int:
        """A span is one Hadamard block where it can be, and 512 to 4096 values."""
        return min(256, max(32, min(max(self.hadamard, 2048), next_power_of_two(self.k)) // 16))

    @property
    def spans(self) -> int:
        return ceil_div(self.k, 16 * self.threads)

    @property
    def _row_bytes(self) -> int:
        return ceil_div(self.k, 8) * 8 * FLOAT_BYTES[self.dtype]

    @property
    def staged(self) -> bool:
        return self._row_bytes <= 64 << 10

    @property
    def shared_bytes(self) -> int:
        return (self._row_bytes if self.staged else 32) + 4 * 17 * self.threads + 128

    def out_pitch(self, k: int) -> int:
        return round_up(ceil_div(self.k, 2), 16)

    def step(self, site: Site) -> Step:
        launch, pack = site.launch, self.params.pack
        # Every block reads its whole row, so a row is shared out only while the card has room.
        rows, spans, scales_at = site.rows, min(self.spans, 2 * site.sms // site.rows or 1), site.scales_at

        def run(
            x: int, pitch: int, scales: bytes, out: int, out_scales: int, given: Mapping[str, Any]
        ) -> bytes:
            tables = given["permutation"], given["signs"], given["boundaries"]
            launch(rows, spans, pack(x, pitch, *tables, out, out_scales, given["eps"], given["gain"]))
            return scales_at(out_scales)

        return run
