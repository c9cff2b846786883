"""The problems behind the drop-ins, and the small kernels that only they need. None of this needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from kgen.formats import Format, weight_format
from kgen.formats.weights.borrowed import laid_out
from kgen.jit.structs import Field, Struct
from kgen.kernels.problem import Problem
from kgen.kernels.prologues.base import Helper

# BitNet's kernel splits these fused problems' rows into this many equal parts.
_BITNET_PARTS = {(3840, 2560): 3, (13824, 2560): 2, (20480, 3200): 2, (4800, 3200): 6}


def bitnet_parts(n: int, k: int) -> tuple[int, ...]:
    count = _BITNET_PARTS.get((n, k), 1)
    return (n // count,) * count


def bitnet_problem(arch: str, parts: tuple[int, ...], k: int, out_dtype: str = "bf16") -> Problem:
    *starts, n = accumulate(parts)
    return Problem(laid_out(Format("w2a8"), "bitnet", tuple(starts)), n, k, arch, out_dtype=out_dtype)


def gptq_problem(arch: str, bits: int, group_size: int | None, n: int, k: int, dtype: str) -> Problem:
    format = Format(f"w{bits}a16", group_size=group_size, scale_bits=32)
    return Problem(laid_out(format, exact=True), n, k, arch, dtype, "f32")


@dataclass(frozen=True)
class TransposeScalesSpec(Helper):
    packed: bool
    staged: bool

    template: ClassVar = "compat/transpose_scales.cu"
    params = Struct(
        "Params",
        Field("const u32*", "scales"),
        Field("i64", "batch_stride"),
        Field("i64", "row_stride"),
        Field("i64", "column_stride"),
        Field("u32*", "out", "[batch][words][pitch]"),
        Field("int", "rows"),
        Field("int", "columns"),
        Field("int", "pitch"),
        Field("int", "row_tiles"),
    )
    threads: ClassVar = 256
    tile_rows: ClassVar = 32
    tile_columns: ClassVar = 64

    @property
    def name(self) -> str:
        # DeepGEMM's benchmarks find the packing kernel by this part of its name.
        job = "pack_fp32_into_ue8m0" if self.packed else "transpose_fp32"
        return f"kgen_{job}_from_{'rows' if self.staged else 'columns'}"

    @property
    def shared_bytes(self) -> int:
        return 4 * self.tile_rows * (self.tile_columns + 1) if self.staged else 0


@dataclass(frozen=True)
class PackGroupedScalesSpec(Helper):
    name: ClassVar = "kgen_pack_fp32_into_ue8m0_k_grouped"
    template: ClassVar = "compat/pack_grouped_scales.cu"
    params = Struct(
        "Params",
        Field("const u32*", "scales"),
        Field("i64", "row_stride"),
        Field("i64", "column_stride"),
        Field("const int*", "ks", "each group's K"),
        Field("u32*", "out"),
        Field("int", "groups"),
        Field("int", "rows"),
        Field("int", "columns"),
        Field("int", "ks_stride"),
    )
    threads: ClassVar = 256
    tile_columns: ClassVar = 4 * threads
    shared_bytes: ClassVar = 0


@dataclass(frozen=True)
class CastTilesSpec(Helper):
    k: int
    dtype: str
    ue8m0: bool
    by_column: bool

    template: ClassVar = "compat/cast_tiles.cu"
    params = Struct(
        "Params",
        Field("const u8*", "x"),
        Field("i64", "x_pitch"),
        Field("u8*", "out"),
        Field("float*", "scales"),
        Field("i64", "rows"),
    )
    threads: ClassVar = 256
    shared_bytes: ClassVar = threads // 32 * 128 * 4

    @property
    def problem(self) -> Problem:
        return Problem(Format("fp8", ue8m0=self.ue8m0), 1, self.k, self.arch, self.dtype)

    @property
    def name(self) -> str:
        return f"kgen_cast_{'channels' if self.by_column else 'blocks'}_{self.dtype}_to_e4m3_{self.k}"


@dataclass(frozen=True)
class RepackGptqSpec(Helper):
    bits: int

    template: ClassVar = "compat/repack_gptq.cu"
    matrix = Struct(
        "Matrix", Field("const u32*", "data"), Field("i64", "row_stride"), Field("i64", "column_stride")
    )
    params = Struct(
        "Params",
        Field(matrix, "codes"),
        Field(matrix, "scales"),
        Field(matrix, "zeros"),
        Field("Chunk*", "packed"),
        Field("u64*", "groups"),
        Field("int", "n"),
        Field("int", "code_rows"),
        Field("int", "blocks"),
        Field("int", "group_count"),
        Field("int", "repeats", "each of GPTQ's groups makes this many of kgen's"),
    )
    threads: ClassVar = 256
    channels: ClassVar = threads // 4
    shared_bytes: ClassVar = 0

    @property
    def fields(self) -> int:
        return weight_format(Format(f"w{self.bits}a16")).fields

    @property
    def name(self) -> str:
        return f"kgen_repack_gptq_{self.bits}"


@dataclass(frozen=True)
class SplitFloatsSpec(Helper):
    name: ClassVar = "kgen_split_f32_into_bf16"
    template: ClassVar = "compat/split_floats.cu"
    params = Struct(
        "Params",
        Field("const float*", "x"),
        Field("i64", "token_stride"),
        Field("i64", "k_stride"),
        Field("u16*", "terms", "[tokens][3][pitch], with zeros past k"),
        Field("int", "k"),
        Field("int", "pitch"),
    )
    threads: ClassVar = 256
    shared_bytes: ClassVar = 0
    terms: ClassVar = 3


@dataclass(frozen=True)
class AddTermsSpec(Helper):
    name: ClassVar = "kgen_add_terms"
    template: ClassVar = "compat/add_terms.cu"
    params = Struct(
        "Params",
        Field("const float*", "products", "[tokens][terms][n]"),
        Field("float*", "out"),
        Field("i64", "token_stride"),
        Field("i64", "channel_stride"),
        Field("int", "n"),
        Field("int", "terms"),
    )
    threads: ClassVar = 256
    shared_bytes: ClassVar = 0


HELPERS = (
    TransposeScalesSpec,
    PackGroupedScalesSpec,
    CastTilesSpec,
    RepackGptqSpec,
    SplitFloatsSpec,
    AddTermsSpec,
)
