"""The prologues that put tokens' rows into expert order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kgen.common.sizes import ceil_div, next_power_of_two, round_up
from kgen.formats.activations.base import SCALES_IN_WORD
from kgen.jit.structs import Field, Struct
from kgen.kernels.params import MOVE, NOTHING, STRIDED, UE8M0
from kgen.kernels.prologues.base import Prologue, Site, Step


@dataclass(frozen=True)
class _RowMover(Prologue):
    """Tokens of any type, with their scales, into expert order."""

    row_bytes: int

    writes_scales: ClassVar = True
    picks_rows: ClassVar = True

    def out_pitch(self, k: int) -> int:
        return round_up(self.row_bytes, 16)

    def _launcher(self, site: Site) -> Callable[[bytes, Mapping[str, Any]], None]:
        """From a packed Move and the named arguments."""
        raise NotImplementedError

    def step(self, site: Site) -> Step:
        launch, tokens, columns, out_stride = (
            self._launcher(site),
            site.tokens,
            site.scale_columns,
            site.group_stride,
        )

        def run(
            x: int, pitch: int, scales: bytes, out: int, out_scales: int, given: Mapping[str, Any]
        ) -> bytes:
            address, stride, group_stride, kind, _ = STRIDED.unpack(scales)
            words = 0 if not address else ceil_div(columns, SCALES_IN_WORD) if kind == UE8M0 else columns
            scaling = address, stride // 4, group_stride // 4, out_scales, out_stride
            launch(MOVE.pack(x, pitch, out, *scaling, tokens, words), given)
            return STRIDED.pack(out_scales, 4, 4 * out_stride, kind, 0) if address else NOTHING

        return run


@dataclass(frozen=True)
class PickSpec(_RowMover):
    """The caller says which token each row takes."""

    template: ClassVar = "prologues/pick.cu"
    params = Struct("Params", Field(MOVE, "move"), Field("const int*", "rows"))
    shared_bytes: ClassVar = 0

    @property
    def name(self) -> str:
        return f"kgen_pick_{self.row_bytes}"

    @property
    def threads(self) -> int:
        return min(256, max(32, next_power_of_two(ceil_div(self.row_bytes, 64))))

    def _launcher(self, site: Site) -> Callable[[bytes, Mapping[str, Any]], None]:
        launch, pack, rows = site.launch, self.params.pack, site.rows
        return lambda move, given: launch(rows, 1, pack(move, given["rows"]))


@dataclass(frozen=True)
class SortSpec(_RowMover):
    """It finds the order itself, from a router's choices."""

    experts: int

    template: ClassVar = "prologues/sort.cu"
    params = Struct(
        "Params",
        Field(MOVE, "move"),
        Field("const int*", "choices"),
        Field("int*", "offsets", "where each expert's rows start, and where the last one's end"),
        Field("int*", "rows", "each choice's, or -1"),
        Field("bool", "wide"),
        Field("int", "count"),
        Field("int", "top_k"),
        Field("int", "run", "the choices that one block moves"),
    )
    threads: ClassVar = 512

    @property
    def name(self) -> str:
        return f"kgen_sort_{self.row_bytes}_into_{self.experts}"

    @property
    def shared_bytes(self) -> int:
        return 8 * self.experts

    def _launcher(self, site: Site) -> Callable[[bytes, Mapping[str, Any]], None]:
        launch, pack, count = site.launch, self.params.pack, site.rows
        run = ceil_div(count, site.sms)
        blocks, top_k = ceil_div(count, run), count // site.tokens
        return lambda move, given: launch(blocks, 1, pack(move, *given["routing"], count, top_k, run))
