"""The kernel that ends a mixture-of-experts layer."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

from kgen.common.sizes import FLOAT_BYTES, ceil_div
from kgen.jit.structs import Field, Struct
from kgen.kernels.params import STRIDED
from kgen.kernels.prologues.base import Helper


@dataclass(frozen=True)
class CombineSpec(Helper):
    """The weighted sum of each token's rows."""

    n: int
    dtype: str

    template: ClassVar = "combine.cu"
    params = Struct(
        "Params",
        Field("const Values*", "products"),
        Field("const int*", "rows", "each choice's, or null if the products are in the choices' order"),
        Field("const int*", "choices"),
        Field(STRIDED, "weights"),
        Field("Values*", "out"),
        Field("int", "experts"),
        Field("int", "top_k"),
        Field("bool", "wide"),
    )
    threads: ClassVar = 128
    shared_bytes: ClassVar = 0

    @property
    def name(self) -> str:
        return f"kgen_combine_{self.dtype}_{self.n}"

    @property
    def width(self) -> int:
        return gcd(self.n, 16 // FLOAT_BYTES[self.dtype])

    @property
    def spans(self) -> int:
        """The blocks that share a token."""
        return ceil_div(self.n // self.width, self.threads)
