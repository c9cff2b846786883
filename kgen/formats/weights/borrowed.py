"""The drop-ins' weights, which kernels read where the caller keeps them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

from kgen.common.lazy import torch
from kgen.common.sizes import MAX_N, ceil_div, checked_size
from kgen.errors import ArgumentError
from kgen.formats.activations.e4m3 import FP8_BLOCK
from kgen.formats.format import Format
from kgen.formats.parts import Dice, Tensors
from kgen.formats.registry import class_of
from kgen.formats.weights.base import WeightFormat
from kgen.formats.weights.bitnet import BitnetTiles
from kgen.formats.weights.codebook import W4A4
from kgen.formats.weights.fp8 import Fp8
from kgen.formats.weights.signed import W2A8, W8A8
from kgen.formats.weights.unsigned import UnsignedFormat


class _Rows(WeightFormat):
    """Row-major with no padding, and every row on a multiple of 16 bytes."""

    borrowed = True
    multiples = (1, 32)
    storage = "rows"
    tuned_as: ClassVar[tuple[str, ...]] = ("packed",)

    def row_bytes(self, k: int) -> int:
        return ceil_div(k * self.bits, 8)

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return super().pack_codes(codes)[:, : self.row_bytes(codes.shape[1])]


class _Bytes(_Rows):
    """The same at any address."""

    aligned = False
    multiples = (1, 1)
    storage, tuned_as = "bytes", ()

    @property
    def tma_ready(self) -> bool:
        return False

    def loading_rounds(self, depth: int) -> int:
        return depth + 3


class _ScaledByRow(Fp8):
    """DeepGEMM's, with a scale for each row and block."""

    @property
    def block_rows(self) -> int:
        return 1

    @property
    def tma_ready(self) -> bool:
        return False

    @property
    def layout_fields(self) -> dict[str, Any]:
        return super().layout_fields | {"scale_rows": 1}


class _Repacked(UnsignedFormat):
    """GPTQ's, packed just before the call. Only `mma` keeps them exact: wgmma rounds scaled weights."""

    borrowed = True

    @property
    def tma_ready(self) -> bool:
        return False

    @property
    def layout_fields(self) -> dict[str, Any]:
        return {"exact": True}

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        tensors = super().random(dice, n, k)
        return tensors | {"scales": dice.near_one(*tensors["scales"].shape) / (1 << self.bits)}


_ROW_MAJOR = {"rows": _Rows, "bytes": _Bytes}
_REPACKED = ("w2a16", "w3a16", "w4a16", "w8a16")
_STORAGES = ("packed", *_ROW_MAJOR, "bitnet")


def laid_out(
    format: Format,
    storage: str = "packed",
    part_starts: tuple[int, ...] = (),
    scale_rows: int = FP8_BLOCK,
    exact: bool = False,
) -> WeightFormat:
    """The inverse of `layout_fields`."""
    if storage not in _STORAGES:
        raise ArgumentError(f"storage must be one of {', '.join(_STORAGES)}; got {storage!r}")
    scheme = class_of(format.scheme).variant(format)
    wanted = {"storage": storage != "packed", "scale_rows": scale_rows != FP8_BLOCK, "exact": exact}
    if storage == "bitnet" and scheme is W2A8 and sum(wanted.values()) == 1:
        return BitnetTiles(
            format, tuple(checked_size("a part's start", row, 0, MAX_N) for row in part_starts)
        )
    layouts: list[type] = []
    if storage in _ROW_MAJOR and scheme in (W4A4, W8A8, Fp8):
        layouts.append(_ROW_MAJOR[storage])
    if scale_rows == 1 and scheme is Fp8:
        layouts.append(_ScaledByRow)
    if exact and issubclass(scheme, UnsignedFormat):
        layouts.append(_Repacked)
    if part_starts or len(layouts) != sum(wanted.values()):
        raise ArgumentError(f"no drop-in has {format} with storage={storage!r} and these other fields")
    weights: WeightFormat = (_combined(scheme, *layouts) if layouts else scheme)(format)
    return weights


@cache
def _combined(scheme: type, *layouts: type) -> type:
    def reduce(self: WeightFormat) -> tuple[Any, ...]:
        return _rebuilt, (self.format, self.layout_fields)  # pickle cannot find this class by name

    bases = layouts if issubclass(layouts[-1], scheme) else (*layouts, scheme)
    return type("".join(base.__name__ for base in bases), bases, {"__reduce__": reduce})


def _rebuilt(format: Format, fields: dict[str, Any]) -> WeightFormat:
    return laid_out(format, **fields)


def layouts_of(format: Format, n: int, out_dtype: str) -> Iterator[WeightFormat]:
    """Those that the drop-ins give this format, for the sweeps."""
    if format in (Format("w4a4"), Format("w8a8"), Format("fp8")):
        heights = (1, FP8_BLOCK) if format.scheme == "fp8" else (FP8_BLOCK,)
        yield from (laid_out(format, storage, scale_rows=rows) for storage in _ROW_MAJOR for rows in heights)
    if format == Format("w2a8") and n % 16 == 0:
        yield laid_out(format, "bitnet")
    if format.scheme in _REPACKED and format.scale_bits == 32 and out_dtype == "f32":
        yield laid_out(format, exact=True)


def takes_every_routing(format: Format) -> bool:
    """DeepGEMM's grouped layouts."""
    return format == Format("fp8")
