"""RMSNorm, by itself or at the head of the kernel that quantizes its result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from kgen.common.sizes import FLOAT_BYTES, ceil_div, next_power_of_two, round_up
from kgen.jit.structs import Field, Struct
from kgen.kernels.params import NORM
from kgen.kernels.prologues.base import Prologue, Site, Step

_MOST_STAGED_BYTES = 64 << 10


@dataclass(frozen=True)
class NormSpec(Prologue):
    """Floats to floats. The named argument "norm" is a packed Norm."""

    k: int
    dtype: str

    template: ClassVar = "prologues/norm.cu"
    params = Struct(
        "Params", Field("const u8*", "x"), Field("i64", "x_pitch"), Field("Row*", "out"), Field(NORM, "norm")
    )

    @property
    def name(self) -> str:
        return f"kgen_norm_{self.dtype}_{self.k}"

    @property
    def threads(self) -> int:
        return min(512, max(32, next_power_of_two(ceil_div(self.k, 16))))

    @property
    def norm_depth(self) -> int:
        """The octets that a thread holds at once."""
        return 8 // FLOAT_BYTES[self.dtype]

    @property
    def shared_bytes(self) -> int:
        return round_up(4 * ceil_div(self.k, 256), 16)

    def out_pitch(self, k: int) -> int:
        return round_up(self.k, 8) * FLOAT_BYTES[self.dtype]

    def absorbing(self, later: Prologue) -> Prologue | None:
        fits = self.out_pitch(self.k) <= _MOST_STAGED_BYTES
        return replace(later, normed=True) if fits and isinstance(later, Quantizer) else None

    def step(self, site: Site) -> Step:
        launch, pack, rows = site.launch, self.params.pack, site.rows

        def run(
            x: int, pitch: int, scales: bytes, out: int, out_scales: int, given: Mapping[str, Any]
        ) -> bytes:
            launch(rows, 1, pack(x, pitch, out, given["norm"]))
            return scales

        return run


@dataclass(frozen=True)
class Quantizer(Prologue):
    """A prologue from floats. If it is `normed`, it first normalizes them into shared memory."""

    normed: bool = field(default=False, kw_only=True)

    own_params: ClassVar[Struct]
    writes_scales: ClassVar = True

    @property
    def params(self) -> Struct:  # type: ignore[override]
        """A launch packs its own, and appends the packed Norm."""
        return Struct("Params", *self.own_params.fields, *[Field(NORM, "norm")] * self.normed)
