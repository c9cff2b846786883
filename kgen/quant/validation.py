"""Checks a caller's codes, scales and the rest, and makes a PlainWeight of them without rounding."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from kgen.common.checks import FLOATS, INTEGERS, check_finite, check_range, checked_matrix, checked_tensor
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import MAX_K, MAX_N, Format, as_format, checked_size, scheme_of
from kgen.formats.microscales import UE8M0, from_bytes, to_bytes
from kgen.formats.plain import PlainWeight, code_dtype, row_chunks, scales_shape
from kgen.quant.coding import checked_coding
from kgen.quant.regrouping import regrouped

_TINY = torch.finfo(torch.float32).tiny


def checked_shape(name: str, matrix: torch.Tensor) -> tuple[int, int]:
    n, k = matrix.shape
    return checked_size(f"N of {name}", n, 1, MAX_N), checked_size(f"K of {name}", k, 1, MAX_K)


def checked_layer(
    format: Format,
    codes: object,
    scales: object,
    zeros: object,
    *,
    g_idx: object = None,
    input_scale: object = None,
    levels: object = None,
    global_scale: object = None,
    **coding: Any,
) -> PlainWeight:
    codes = _checked_codes(format, codes)
    (n, k), device, scheme = codes.shape, codes.device, scheme_of(format)
    scales, shape = _checked_scales(format, scales, device), scales_shape(format, n, k)
    if g_idx is not None and not scheme.grouped:
        raise ArgumentError(f"g_idx must be None: {format.scheme} has no groups")
    if g_idx is not None and format.group_size and scales.dim() == 2:
        shape = (n, scales.shape[1] or 1)
    layer = PlainWeight(format, codes, _as_stored("scales", scales, shape, format, codes).float())
    check_finite("scales", layer.scales)
    if input_scale is not None:
        layer = replace(layer, input_scale=_checked_input_scale(format, input_scale, device))
    own = {
        "zeros": (scheme.zero_points, zeros, _with_zeros, "zero points"),
        "levels": (scheme.decoder == "table", levels, _with_levels, "table of levels"),
        "global_scale": (format.scheme == "nvfp4", global_scale, _with_global_scale, "global scale"),
    }
    for name, (has_it, value, with_it, meaning) in own.items():
        if has_it:
            layer = with_it(layer, value)
        elif value is not None:
            raise ArgumentError(f"{name} must be None: {format.scheme} has no {meaning}")
    if g_idx is not None:
        g_idx = checked_tensor("g_idx", g_idx, INTEGERS, (k,)).to(device, torch.int64)
        check_range("g_idx", g_idx, 0, shape[1] - 1)
        layer = regrouped(layer, g_idx)
    if scheme.decoder == "codebook":
        return replace(layer, coding=checked_coding(format, k, codes.device, **coding))
    if given := [name for name, value in coding.items() if value is not None]:
        raise ArgumentError(f"{given[0]} must be None: only w4a4 takes it, and the format is {format}")
    return layer


def with_fitting_scale_bits(layer: PlainWeight, *, fixed: bool) -> PlainWeight:
    """Widens scale_bits=16 to 32 where a scale and its zero point cannot share one word."""
    if layer.zeros is None or layer.format.scale_bits == 32:
        return layer
    if not ((layer.scales.view(torch.int32) & 0xFF).any() or (layer.zeros > 0xFF).any()):
        return layer
    if fixed:
        raise ArgumentError(
            "scale_bits=16 takes scales that fit a 16-bit float and zeros below 256; got wider ones, "
            "which kgen will not round: pass scale_bits=32"
        )
    return replace(layer, format=as_format(layer.format, scale_bits=32))


def _checked_codes(format: Format, value: object) -> torch.Tensor:
    dtype = code_dtype(format)
    codes = checked_matrix("codes", value, [dtype] if dtype.is_floating_point else INTEGERS, "N, K").detach()
    n, k = checked_shape("codes", codes)
    if not dtype.is_floating_point:
        least = -(1 << (format.bits - 1)) if dtype.is_signed else 0
        check_range(f"codes of {format.scheme}", codes, least, least + (1 << format.bits) - 1)
    elif any(((codes[rows].view(torch.uint8) & 0x7F) == 0x7F).any() for rows in row_chunks(n, k)):
        raise ArgumentError("codes must be finite; got NaN")
    return codes.to(dtype)


def _checked_input_scale(format: Format, value: object, device: torch.device) -> torch.Tensor:
    if scheme_of(format).activation != "int8" and format.options.get("activation_scale") != "token":
        raise ArgumentError(
            f"input_scale must be None for {format}: it is for wNa8, or fp8 with activation_scale='token'"
        )
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = checked_tensor("input_scale", value, FLOATS).item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ArgumentTypeError(f"input_scale must be one number; got {value!r:.60}")
    if not _TINY <= value <= 1 / _TINY:  # so that its reciprocal is an ordinary float32 too
        raise ArgumentError(f"input_scale must be positive, from 2^-126 to 2^126; got {value}")
    return torch.tensor([value], dtype=torch.float32, device=device)


def _checked_scales(format: Format, value: object, device: torch.device) -> torch.Tensor:
    if scheme_of(format).scale_rule != "micro":
        return checked_tensor("scales", value, FLOATS, device=device)
    own = UE8M0 if format.scheme == "mxfp4" else (torch.float8_e4m3fn,)
    given = checked_tensor("scales", value, (*FLOATS, *own), device=device).detach()
    scales = from_bytes(format, given) if given.dtype in own else given.float()
    if not torch.equal(from_bytes(format, to_bytes(format, scales)), scales):
        kind = "powers of two from 2^-127" if format.scheme == "mxfp4" else "e4m3 values from 0 to 448"
        raise ArgumentError(
            f"scales of {format.scheme} must be {kind}; got others, which kgen will not round"
        )
    return scales


def _with_levels(layer: PlainWeight, value: object) -> PlainWeight:
    """A power of two moves between levels and scales, so that the largest level is over 1/2, up to 1."""
    if value is None:
        return replace(layer, levels=layer.scales.new_tensor(scheme_of(layer.format).levels))
    levels = checked_tensor("levels", value, FLOATS, (16,)).detach().to(layer.scales)
    largest = levels.abs().max().item()
    if not 2.0**-64 <= largest <= 2.0**64:
        raise ArgumentError(f"the largest of levels must be from 2^-64 to 2^64 in size; got {largest}")
    power = 2.0 ** math.ceil(math.log2(largest))
    scales = layer.scales * power
    check_finite("scales times the largest level", scales)
    return replace(layer, levels=levels / power, scales=scales)


def _with_global_scale(layer: PlainWeight, value: object) -> PlainWeight:
    if value is None:
        raise ArgumentError("global_scale must be given for nvfp4; got None")
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = torch.tensor(float(value), dtype=torch.float32)
    given = checked_tensor("global_scale", value, FLOATS).to(layer.scales)
    by_row = _as_stored("global_scale", given, layer.codes.shape[:1], layer.format, layer.codes)
    if not ((by_row >= _TINY) & (by_row <= 1 / _TINY)).all():
        raise ArgumentError("global_scale must be positive, from 2^-126 to 2^126; got other values")
    return replace(layer, global_scale=by_row.contiguous())


def _with_zeros(layer: PlainWeight, value: object) -> PlainWeight:
    format, middle = layer.format, 1 << (layer.format.bits - 1)
    if value is None:
        if not format.symmetric:
            raise ArgumentError(f"zeros must be given for {format}; got None. Or pass symmetric=True")
        return replace(layer, zeros=torch.full_like(layer.scales, middle, dtype=torch.int16))
    zeros = checked_tensor("zeros", value, INTEGERS, device=layer.codes.device)
    zeros = _as_stored("zeros", zeros, tuple(layer.scales.shape), format, layer.codes)
    if format.symmetric:
        check_range("zeros of a symmetric format", zeros, middle, middle)
    else:
        check_range("zeros", zeros, 0, 2 * middle)  # GPTQ's version 1 can mean 2^bits
    return replace(layer, zeros=zeros.to(torch.int16))


def _as_stored(
    name: str, values: torch.Tensor, shape: tuple[int, ...], format: Format, codes: torch.Tensor
) -> torch.Tensor:
    """Takes [N] and [N, 1] for each other, and one value for every row."""
    n, k = codes.shape
    if values.shape == shape:
        return values.detach()
    if math.prod(shape[1:]) == 1 and values.shape in ((), (1,), (1, 1), shape[:1], (shape[0], 1)):
        return values.detach().reshape(-1).expand(shape[0]).reshape(shape)
    raise ArgumentError(
        f"{name} must have shape {list(shape)} for {format} with N = {n} and K = {k}; "
        f"got {list(values.shape)}"
    )
