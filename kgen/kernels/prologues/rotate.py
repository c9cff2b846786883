"""The prologue that rotates floats and rounds them to a codebook."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

from kgen.common.sizes import FLOAT_BYTES, ceil_div, next_power_of_two, round_up
from kgen.formats.activations.rotated import RotatedActivations
from kgen.jit.structs import Field, Struct
from kgen.kernels.problem import Problem
from kgen.kernels.prologues.base import Prologue, Site, Step
from kgen.kernels.prologues.expand import ExpandSpec
from kgen.kernels.prologues.norm import Quantizer

_FEW_TOKENS = 128
_MOST_SPANS = 7  # with more, the staged rows leave an SM too few warps


@dataclass(frozen=True)
class RotateSpec(Quantizer):
    """Floats to packed 4-bit codes, through w4a4's rotation."""

    k: int
    hadamard: int
    dtype: str
    index: str = "int"  # the permutation's type: "int" or "i64"
    tokens: int = 1  # to a block
    expands: bool = False

    template: ClassVar = "prologues/rotate.cu"
    norm_depth: ClassVar = 2
    own_params = Struct(
        "Params",
        Field("const u8*", "x"),
        Field("i64", "x_pitch"),
        Field("const Index*", "permutation"),
        Field("const i8*", "signs"),
        Field("const float*", "boundaries"),
        Field(
            "const i8*", "codebook", "if it expands. The tables are then a Weight's, and may be read early"
        ),
        Field("u8*", "out", "rows are padded to 16 bytes"),
        Field("float*", "norms"),
        Field("float", "eps"),
        Field("float", "gain"),
        Field("int", "m"),
    )

    @classmethod
    def of(cls, problem: Problem) -> RotateSpec:
        size = cast(RotatedActivations, problem.activations).hadamard_size(problem.k)
        return cls(problem.arch, problem.k, size, problem.dtype)

    @property
    def name(self) -> str:
        return (
            f"kgen_{'norm_' * self.normed}rotate_{self.dtype}_{self.k}_h{self.hadamard}"
            + f"_t{self.tokens}" * (self.tokens > 1)
            + "_expand" * self.expands
        )

    @property
    def threads(self) -> int:
        """A span is one Hadamard block where it can be, and 512 to 4096 values."""
        span = min(max(self.hadamard, 1024, ceil_div(self.k, _MOST_SPANS)), self.k)
        return min(256, max(32, next_power_of_two(span) // 16))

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
        return self.tokens * ((self._row_bytes if self.staged else 32) + 4 * 17 * self.threads + 32) + 96

    @property
    def blocks_per_sm(self) -> int:
        return 2

    def for_tiles_of(self, tokens: int) -> RotateSpec:
        """Two tokens to a block share their reads of the rotation, if enough of them fill the card."""
        paired = replace(self, tokens=2)
        return paired if tokens > _FEW_TOKENS and self.staged and paired.shared_bytes <= 96 << 10 else self

    def absorbing(self, later: Prologue) -> RotateSpec | None:
        return replace(self, expands=True) if isinstance(later, ExpandSpec) else None

    def out_pitch(self, k: int) -> int:
        return round_up(self.k, 128) if self.expands else round_up(ceil_div(self.k, 2), 16)

    def step(self, site: Site) -> Step:
        launch, pack = site.launch, self.own_params.pack
        # Every block reads its whole row, so a row is shared out only while the card has room.
        rows, blocks = site.rows, ceil_div(site.rows, self.tokens)
        scales_at, expands, normed = site.scales_at, self.expands, self.normed
        spans = min(self.spans, 4 * site.sms // blocks or 1)

        def run(
            x: int, pitch: int, scales: bytes, out: int, out_scales: int, given: Mapping[str, Any]
        ) -> bytes:
            tables = (
                given["permutation"],
                given["signs"],
                given["boundaries"],
                given["token_codebook"] if expands else 0,
            )
            packed = pack(x, pitch, *tables, out, out_scales, given["eps"], given["gain"], rows)
            launch(blocks, spans, packed + given["norm"] if normed else packed)
            return scales_at(out_scales)

        return run
