"""The problems behind the drop-ins, and the small kernels that only they need. None of this needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from kgen.formats import SCHEMES, Format
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import Helper

# BitNet's kernel splits these fused problems' rows into this many equal parts.
_BITNET_PARTS = {(3840, 2560): 3, (13824, 2560): 2, (20480, 3200): 2, (4800, 3200): 6}


def bitnet_parts(n: int, k: int) -> tuple[int, ...]:
    count = _BITNET_PARTS.get((n, k), 1)
    return (n // count,) * count


def bitnet_problem(arch: str, parts: tuple[int, ...], k: int, out_dtype: str = "bf16") -> Problem:
    *starts, n = accumulate(parts)
    return Problem(
        Format("w2a8"), n, k, arch, out_dtype=out_dtype, storage="bitnet", part_starts=tuple(starts)
    )


def gptq_problem(arch: str, bits: int, group_size: int | None, n: int, k: int, dtype: str) -> Problem:
    format = Format(f"w{bits}a16", group_size=group_size, scale_bits=32)
    return Problem(format, n, k, arch, dtype, "f32", exact=True)


@dataclass(frozen=True)
class TransposeScalesSpec(Helper):
    packed: bool
    staged: bool

    template: ClassVar = "compat/transpose_scales.cu"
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
    threads: ClassVar = 256
    channels: ClassVar = threads // 4
    shared_bytes: ClassVar = 0

    @property
    def fields(self) -> int:
        return SCHEMES[f"w{self.bits}a16"].fields

    @property
    def name(self) -> str:
        return f"kgen_repack_gptq_{self.bits}"


@dataclass(frozen=True)
class SplitFloatsSpec(Helper):
    name: ClassVar = "kgen_split_f32_into_bf16"
    template: ClassVar = "compat/split_floats.cu"
    threads: ClassVar = 256
    shared_bytes: ClassVar = 0
    terms: ClassVar = 3


@dataclass(frozen=True)
class AddTermsSpec(Helper):
    name: ClassVar = "kgen_add_terms"
    template: ClassVar = "compat/add_terms.cu"
    threads: ClassVar = 256
    shared_bytes: ClassVar = 0
