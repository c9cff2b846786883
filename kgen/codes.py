"""Checks a caller's codes, scales and the rest, and makes a PlainLayer of them without rounding."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from kgen.checks import FLOATS, INTEGERS, check_finite, check_range, checked_matrix, checked_tensor
from kgen.codebook import fit_int8, lloyd_max_levels
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import MAX_K, MAX_N, Format, as_format, checked_size, hadamard_size, scheme_of
from kgen.plain import Coding, PlainLayer, code_dtype, row_chunks, scales_shape
from kgen.rotation import seeded_rotation
from kgen.scattered import regrouped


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
    **coding: Any,
) -> PlainLayer:
    codes = _checked_codes(format, codes)
    (n, k), device, scheme = codes.shape, codes.device, scheme_of(format)
    scales, shape = checked_tensor("scales", scales, FLOATS, device=device), scales_shape(format, n, k)
    if g_idx is not None and scheme.scale_rule != "groups":
        raise ArgumentError(f"g_idx must be None: {format.scheme} has no groups")
    if g_idx is not None and format.group_size and scales.dim() == 2:
        shape = (n, scales.shape[1] or 1)
    layer = PlainLayer(format, codes, _as_stored("scales", scales, shape, format, codes).float())
    check_finite("scales", layer.scales)
    if input_scale is not None:
        layer = replace(layer, input_scale=_checked_input_scale(format, input_scale, device))
    if scheme.scale_rule == "groups":
        layer = replace(layer, zeros=_checked_zeros(layer, zeros))
        if g_idx is not None:
            g_idx = checked_tensor("g_idx", g_idx, INTEGERS, (k,)).to(device, torch.int64)
            check_range("g_idx", g_idx, 0, shape[1] - 1)
            layer = regrouped(layer, g_idx)
    elif zeros is not None:
        raise ArgumentError(f"zeros must be None: {format.scheme} has no zero points")
    if scheme.decoder == "codebook":
        return replace(layer, coding=checked_coding(format, k, codes.device, **coding))
    if given := [name for name, value in coding.items() if value is not None]:
        raise ArgumentError(f"{given[0]} must be None: only w4a4 takes it, and the format is {format}")
    return layer


def with_fitting_scale_bits(layer: PlainLayer, *, fixed: bool) -> PlainLayer:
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
    least = torch.finfo(torch.float32).tiny
    if not least <= value <= 1 / least:  # so that its reciprocal is an ordinary float32 too
        raise ArgumentError(f"input_scale must be positive, from 2^-126 to 2^126; got {value}")
    return torch.tensor([value], dtype=torch.float32, device=device)


def _checked_zeros(layer: PlainLayer, value: object) -> torch.Tensor:
    format, middle = layer.format, 1 << (layer.format.bits - 1)
    if value is None:
        if not format.symmetric:
            raise ArgumentError(f"zeros must be given for {format}; got None. Or pass symmetric=True")
        return torch.full_like(layer.scales, middle, dtype=torch.int16)
    zeros = checked_tensor("zeros", value, INTEGERS, device=layer.codes.device)
    zeros = _as_stored("zeros", zeros, tuple(layer.scales.shape), format, layer.codes)
    if format.symmetric:
        check_range("zeros of a symmetric format", zeros, middle, middle)
    else:
        check_range("zeros", zeros, 0, 2 * middle)  # GPTQ's version 1 can mean 2^bits
    return zeros.to(torch.int16)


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


def checked_coding(
    format: Format,
    k: int,
    device: torch.device,
    *,
    codebook: object = None,
    step: object = None,
    activation_codebook: object = None,
    activation_step: object = None,
    permutation: object = None,
    signs: object = None,
    boundaries: object = None,
) -> Coding:
    """What is left out is as `quantize` has it. These tensors are small, so any device will do."""
    hadamard_size(format, k)
    weight = _checked_codebook("", codebook, step) or fit_int8(lloyd_max_levels(k))
    activation = _checked_codebook("activation_", activation_codebook, activation_step) or weight
    codebooks = torch.tensor([weight[0], activation[0]], dtype=torch.int8, device=device)
    steps = torch.tensor([weight[1], activation[1]], dtype=torch.float32, device=device)
    check_finite("step and activation_step", steps)

    if boundaries is None:
        levels = codebooks[1] * steps[1]
        if (levels[1:] < levels[:-1]).any():
            raise ArgumentError("boundaries must be given, since the activation's codebook does not ascend")
        boundaries = (levels[1:] + levels[:-1]) / 2
    edges = checked_tensor("boundaries", boundaries, FLOATS, (15,)).detach().to(device, torch.float32)
    if not (edges[1:] >= edges[:-1]).all():
        raise ArgumentError(f"boundaries must ascend; got {edges.tolist()}")

    order, flips = _checked_rotation(k, permutation, signs)
    return Coding(codebooks, steps, order.to(device, torch.int32), flips.to(device, torch.int8), edges)


def _checked_codebook(prefix: str, codebook: object, step: object) -> tuple[list[int], float] | None:
    if codebook is None and step is None:
        return None
    if codebook is None or step is None:
        raise ArgumentError(f"{prefix}codebook and {prefix}step must be given together; got only one")
    entries = checked_tensor(f"{prefix}codebook", codebook, INTEGERS, (16,))
    check_range(f"{prefix}codebook", entries, -128, 127)
    if isinstance(step, torch.Tensor) and step.numel() == 1:
        step = step.item()
    if isinstance(step, bool) or not isinstance(step, int | float):
        raise ArgumentTypeError(f"{prefix}step must be a number; got {step!r}")
    return entries.tolist(), float(step)


def _checked_rotation(k: int, permutation: object, signs: object) -> tuple[torch.Tensor, torch.Tensor]:
    if permutation is None and signs is None:
        return seeded_rotation(k)
    if permutation is None or signs is None:
        raise ArgumentError("permutation and signs must be given together; got only one")
    order = checked_tensor("permutation", permutation, INTEGERS, (k,))
    if not torch.equal(order.long().sort().values, torch.arange(k, device=order.device)):
        raise ArgumentError(f"permutation must hold each of 0 to {k - 1} once; got repeats or other values")
    flips = checked_tensor("signs", signs, (*INTEGERS, *FLOATS), (k,)).detach()
    if not (flips.abs() == 1).all():
        raise ArgumentError("signs must all be 1 or -1; got other values")
    return order, flips
