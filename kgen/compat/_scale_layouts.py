"""DeepGEMM's scale layouts. UE8M0 keeps a float's exponent byte alone, so scales must be powers of two."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kgen.common.checks import checked_matrix, checked_tensor
from kgen.common.sizes import MAX_K, MAX_M, ceil_div, checked_size, round_up
from kgen.common.tensors import in_groups
from kgen.compat import _borrow
from kgen.compat import _fp8_options as options
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats.activations.e4m3 import FP8_BLOCK
from kgen.kernels.compat import PackGroupedScalesSpec, TransposeScalesSpec
from kgen.runtime.devices import gpu_for

_FLOAT32, _INT32 = (torch.float32,), (torch.int32,)
_FLOAT32_OR_PACKED = _FLOAT32 + _INT32
_TMA_BYTES = 16
_MAX_COLUMNS = 1 << 21  # their tiles fit along a grid's y
_MAX_SCALES = 1 << 30  # so that sizes and tile counts fit an int


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements of this size, rounded up to a multiple of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise ArgumentError(f"element_size must divide {_TMA_BYTES}; got {element_size!r}")
    return round_up(x, _TMA_BYTES // element_size)


def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: options.Recipe,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: torch.Tensor | None = None,
) -> torch.Tensor:
    """An operand's scales as the GEMMs read them fastest: float32 ones for single rows get mn innermost.

    Others are returned as they are. Nothing is packed, so the last two arguments change nothing.
    """
    scale_rows = options.operand_scale_rows(recipe, is_sfa)
    options.check_flag("disable_ue8m0_cast", disable_ue8m0_cast)
    groups = () if num_groups is None else (checked_size("num_groups", num_groups, 0, MAX_M),)
    rows = ceil_div(checked_size("mn", mn, 0, MAX_M), scale_rows)
    sf = checked_scale_rows("sf", sf, checked_size("k", k, 0, MAX_K), None, (*groups, rows))
    if psum_layout is not None:
        checked_tensor("psum_layout", psum_layout, _INT32, None, sf.device)
    return get_mn_major_tma_aligned_tensor(sf) if scale_rows == 1 and sf.dtype == torch.float32 else sf


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """float32 [mn, k] or [groups, mn, k] with mn innermost, padded to 16 bytes: `sf` itself if it is so."""
    sf = _checked_scales(sf)
    *batch, rows, columns = sf.shape
    if sf.stride() == _mn_major_strides(batch, rows, columns) and not sf.data_ptr() % _TMA_BYTES:
        return sf
    return _transposed(sf, packed=False)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: torch.Tensor, psum_layout: None = None) -> torch.Tensor:
    """The same layout in int32 [..., mn, ceil(k / 4)], each word holding four exponent bytes along k."""
    options.check_only("psum_layout", psum_layout, None, "every row is packed")
    return _transposed(_checked_scales(sf), packed=True)


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor,
    ks_tensor: torch.Tensor | None = None,
    ks: Sequence[int] | None = None,
    gran_k: int = FP8_BLOCK,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool = False,
    *,
    grouped_layout: torch.Tensor | None = None,
    ks_cpu: Sequence[int] | None = None,
) -> torch.Tensor:
    """Packs float32 [sum(ceil(k / 128)), mn] down its columns to int32 [sum(ceil(k / 512)), mn].

    Each group of `ks` starts a new word. `ks_tensor` holds the same sizes in int32, on sf's device.
    `ks_cpu` and `grouped_layout` are DeepGEMM's newer names for those two.
    """
    options.check_gran_k(gran_k)
    if k_alignment is not None:
        options.check_only("k_alignment", k_alignment, FP8_BLOCK, "each group starts at a multiple of that")
    options.check_only("use_psum_layout", use_psum_layout, False, "groups along K are given by their sizes")
    options.check_only("use_padded_sf_layout", use_padded_sf_layout, False, "sf has no rows between groups")
    sf = _checked_scales(checked_matrix("sf", sf, _FLOAT32, "k / 128, mn"))
    rows, columns = sf.shape
    name, ks = options.under_either_name("ks_cpu", ks_cpu, "ks", ks)
    if not isinstance(ks, list | tuple):
        raise ArgumentTypeError(f"{name} must be a list of integers; got {type(ks).__name__}")
    if not all(type(k) is int and k >= 0 for k in ks):
        ks = [checked_size(f"each of {name}", k, 0, (1 << 31) - 1) for k in ks]
    name, sizes = options.under_either_name("grouped_layout", grouped_layout, "ks_tensor", ks_tensor)
    ks_tensor = checked_tensor(name, sizes, _INT32, (len(ks),), sf.device)
    heights = [-(-k // FP8_BLOCK) for k in ks]
    if sum(heights) != rows:
        raise ArgumentError(f"sf must have shape [{sum(heights)}, mn] for these ks; got {list(sf.shape)}")

    words = sum([-(-height // 4) for height in heights])
    out = sf.new_empty((words, columns), dtype=torch.int32)
    if not words * columns:
        return out
    gpu = gpu_for(sf.device)
    if gpu is None:
        return torch.cat([exponent_words(group.T).T for group in sf.split(heights)], out=out)
    pointers = ks_tensor.data_ptr(), out.data_ptr()
    packed = PackGroupedScalesSpec.params.pack(
        sf.data_ptr(), *sf.stride(), *pointers, len(ks), rows, columns, ks_tensor.stride(0)
    )
    across = ceil_div(columns, PackGroupedScalesSpec.tile_columns)
    _borrow.helper(gpu, PackGroupedScalesSpec)(words, across, packed)
    return out


def checked_scale_rows(
    name: str, scales: torch.Tensor, k: int, device: torch.device | None, *choices: tuple[int, ...]
) -> torch.Tensor:
    """Block scales, whose leading dimensions are one of `choices`."""
    scales = checked_tensor(name, scales, _FLOAT32_OR_PACKED, None, device)
    packed = scales.dtype == torch.int32
    shape, columns = tuple(scales.shape), ceil_div(k, 4 * FP8_BLOCK if packed else FP8_BLOCK)
    if shape[:-1] not in choices or shape[-1:] != (columns,):
        expected = " or ".join(str([*rows, columns]) for rows in choices)
        raise ArgumentError(f"{name} of {scales.dtype} must have shape {expected}; got {list(shape)}")
    return scales


def _checked_scales(sf: torch.Tensor) -> torch.Tensor:
    sf = checked_tensor("sf", sf, _FLOAT32)
    shape = sf.shape
    if len(shape) not in (2, 3):
        raise ArgumentError(f"sf must have two or three dimensions; got shape {list(shape)}")
    if shape[-1] > _MAX_COLUMNS or sf.numel() > _MAX_SCALES:
        raise ArgumentError(
            f"sf must have at most {_MAX_COLUMNS} columns and {_MAX_SCALES} values; got shape {list(shape)}"
        )
    return sf


def _mn_major_strides(batch: list[int], rows: int, words: int) -> tuple[int, ...]:
    pitch = round_up(rows, _TMA_BYTES // 4)
    return (words * pitch, 1, pitch) if batch else (1, pitch)


def _transposed(sf: torch.Tensor, packed: bool) -> torch.Tensor:
    *batch, rows, columns = sf.shape
    words, dtype = (ceil_div(columns, 4), torch.int32) if packed else (columns, torch.float32)
    strides = _mn_major_strides(batch, rows, words)
    out = sf.new_empty_strided((*batch, rows, words), strides, dtype=dtype)
    gpu = gpu_for(sf.device)
    if gpu is None:
        return out.copy_(exponent_words(sf) if packed else sf.detach())
    if sf.numel():
        source = (0, *sf.stride())[-3:]
        staged = columns > 1 and source[2] < source[1]
        down = ceil_div(rows, TransposeScalesSpec.tile_rows)
        _borrow.helper(gpu, TransposeScalesSpec, packed, staged)(
            down * batch[0] if batch else down,
            ceil_div(columns, TransposeScalesSpec.tile_columns),
            TransposeScalesSpec.params.pack(
                sf.data_ptr(), *source, out.data_ptr(), rows, columns, strides[-1], down
            ),
        )
    return out


def exponent_words(sf: torch.Tensor) -> torch.Tensor:
    """int32 [..., ceil(k / 4)], each word holding the exponent bytes of four scales."""
    a, b, c, d = in_groups(sf.detach().view(torch.int32) >> 23 & 0xFF, 4).unbind(-1)
    return a | b << 8 | c << 16 | d << 24
