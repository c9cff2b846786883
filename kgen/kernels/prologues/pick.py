"""The prologue that puts tokens' rows into expert order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kgen.common.sizes import ceil_div, next_power_of_two, round_up
from kgen.formats.activations.base import SCALES_IN_WORD
from kgen.jit.structs import Field, Struct
from kgen.kernels.params import NOTHING, STRIDED, UE8M0
from kgen.kernels.prologues.base import Prologue, Site, Step


@dataclass(frozen=True)
class PickSpec(Prologue):
    """Tokens of any type, with their scales, into expert order."""

    row_bytes: int

    template: ClassVar = "prologues/pick.cu"
    writes_scales: ClassVar = True
    picks_rows: ClassVar = True
    params = Struct(
        "Params",
        Field("const u8*", "x"),
        Field("i64", "x_pitch"),
        Field("const int*", "rows"),
        Field("Chunk*", "out"),
        Field("const u32*", "scales"),
        Field("i64", "token_stride"),
        Field("i64", "word_stride"),
        Field("u32*", "out_scales", "[words][out_stride]"),
        Field("int", "out_stride"),
        Field("int", "tokens"),
        Field("int", "words"),
    )
    shared_bytes: ClassVar = 0

    @property
    def name(self) -> str:
        return f"kgen_pick_{self.row_bytes}"

    @property
    def threads(self) -> int:
        return min(256, max(32, next_power_of_two(ceil_div(self.row_bytes, 64))))

    def out_pitch(self, k: int) -> int:
        return round_up(self.row_bytes, 16)

    def step(self, site: Site) -> Step:
        launch, pack = site.launch, self.params.pack
        tokens, rows, columns, out_stride = site.tokens, site.rows, site.scale_columns, site.group_stride

        def run(
            x: int, pitch: int, scales: bytes, out: int, out_scales: int, given: Mapping[str, Any]
        ) -> bytes:
            address, stride, group_stride, kind, _ = STRIDED.unpack(scales)
            words = 0 if not address else ceil_div(columns, SCALES_IN_WORD) if kind == UE8M0 else columns
            scaling = address, stride // 4, group_stride // 4, out_scales, out_stride
            launch(rows, 1, pack(x, pitch, given["rows"], out, *scaling, tokens, words))
            return STRIDED.pack(out_scales, 4, 4 * out_stride, kind, 0) if address else NOTHING

        return run
