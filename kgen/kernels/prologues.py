"""Specs of the kernels that turn a problem's input into its operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from kgen.formats import Format, ceil_div, hadamard_size
from kgen.kernels.problem import FLOAT_BYTES, Problem


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class Helper:
    """What every kernel other than a GEMM has in common."""

    arch: str

    ptx: ClassVar[tuple[str, ...]] = ()
    cluster: ClassVar = 1


@dataclass(frozen=True)
class QuantizeSpec(Helper):
    """Floats to int8 or e4m3."""

    format: Format
    k: int
    dtype: str

    template: ClassVar = "prologues/quantize.cu"

    @classmethod
    def of(cls, problem: Problem) -> QuantizeSpec:
        """Schemes that differ only in their weights share a kernel."""
        if problem.operand == "i8":
            return cls(problem.arch, Format("w8a8"), problem.k, problem.dtype)
        format = Format("fp8", activation_scale=problem.format.activation_scale, ue8m0=problem.format.ue8m0)
        return cls(problem.arch, format, problem.k, problem.dtype)

    @property
    def problem(self) -> Problem:
        return Problem(self.format, 1, self.k, self.arch, self.dtype)

    @property
    def name(self) -> str:
        return f"kgen_quantize_{self.dtype}_to_{self.problem.operand}_{self.k}"

    @property
    def threads(self) -> int:
        return min(512, max(32, _power_of_two_from(ceil_div(self.k, 16))))

    @property
    def shared_bytes(self) -> int:
        return self.threads // 8


@dataclass(frozen=True)
class RotateSpec(Helper):
    """Floats to packed 4-bit codes, through w4a4's rotation."""

    k: int
    hadamard: int
    dtype: str
    index: str = "int"  # the permutation's type: "int" or "i64"

    template: ClassVar = "prologues/rotate.cu"
    resident: ClassVar = 2

    @classmethod
    def of(cls, problem: Problem) -> RotateSpec:
        return cls(problem.arch, problem.k, hadamard_size(problem.format, problem.k), problem.dtype)

    @property
    def name(self) -> str:
        return f"kgen_rotate_{self.dtype}_{self.k}_h{self.hadamard}"

    @property
    def threads(self) -> int:
        """A span is one Hadamard block where it can be, and 512 to 4096 values."""
        return min(256, max(32, min(max(self.hadamard, 2048), _power_of_two_from(self.k)) // 16))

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


@dataclass(frozen=True)
class ExpandSpec(Helper):
    """Packed 4-bit codes to int8."""

    k: int

    template: ClassVar = "prologues/expand.cu"
    threads: ClassVar = 128
    shared_bytes: ClassVar = 0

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


@dataclass(frozen=True)
class GatherSpec(Helper):
    """16-bit floats into the order of a weight's stored columns. It serves every order and padding."""

    k: int

    template: ClassVar = "prologues/gather.cu"

    @property
    def name(self) -> str:
        return f"kgen_gather_{self.k}"

    @property
    def threads(self) -> int:
        return min(512, max(32, _power_of_two_from(ceil_div(self.k, 16))))

    @property
    def staged(self) -> bool:
        return 2 * self.k <= 64 << 10

    @property
    def shared_bytes(self) -> int:
        return 16 * (ceil_div(self.k, 8) if self.staged else 1)


@dataclass(frozen=True)
class PickSpec(Helper):
    """Tokens of any type, with their scales, into expert order."""

    row_bytes: int

    template: ClassVar = "prologues/pick.cu"
    shared_bytes: ClassVar = 0

    @property
    def name(self) -> str:
        return f"kgen_pick_{self.row_bytes}"

    @property
    def threads(self) -> int:
        return min(256, max(32, _power_of_two_from(ceil_div(self.row_bytes, 64))))


def pickers_of(problem: Problem) -> list[PickSpec]:
    """The kernels behind `rows`: for float tokens, and for quantized ones."""
    if not problem.experts:
        return []
    quantized = {"quantize": [problem.k], "expand": [ceil_div(problem.k, 2)], None: []}[problem.preparation]
    return [PickSpec(problem.arch, size) for size in (problem.k * FLOAT_BYTES[problem.dtype], *quantized)]


def gatherer_of(problem: Problem) -> GatherSpec | None:
    """The kernel that goes first if the problem's weight is in act-order."""
    return GatherSpec(problem.arch, problem.k) if problem.format.options.get("group_size") else None


def quantizer_of(problem: Problem) -> QuantizeSpec | RotateSpec | None:
    """The kernel behind `quantize_activation`."""
    if problem.preparation is None:
        return None
    return RotateSpec.of(problem) if problem.preparation == "expand" else QuantizeSpec.of(problem)
