"""Checks a caller's tensors against a format's declarations, and makes a PlainWeight without rounding."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from kgen.common.checks import FLOATS, INTEGERS, checked_matrix, checked_tensor
from kgen.common.sizes import MAX_K, MAX_N, checked_size
from kgen.common.tensors import check_finite, check_range
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import SHARED, Format, Part, WeightFormat, weight_format
from kgen.formats.format import as_format
from kgen.quant.plain import PlainWeight
from kgen.quant.regrouping import regrouped


def checked_shape(name: str, matrix: torch.Tensor) -> tuple[int, int]:
    n, k = matrix.shape
    return checked_size(f"N of {name}", n, 1, MAX_N), checked_size(f"K of {name}", k, 1, MAX_K)


def checked_plain(
    format: Format, codes: object, given: Mapping[str, object], fixed: Container[str] = ()
) -> PlainWeight:
    """None in `given` is nothing. Options that are not `fixed` change if the values need it."""
    weights = weight_format(format)
    codes = _checked_codes(weights, codes)
    given = {name: value for name, value in given.items() if value is not None or name == "scales"}
    parts = with_given_groups(weights.all_parts(*codes.shape), given)
    for name in sorted(given.keys() - parts.keys()):
        hint = _option_for(name, weights, *codes.shape)
        raise ArgumentError(f"{name} must be None: {format} has none, and takes {', '.join(parts)}{hint}")
    tensors = {"codes": codes}
    tensors |= {name: _checked_part(name, value, parts[name], format, codes) for name, value in given.items()}
    tensors = weights.activations.completed(weights.completed(tensors))
    for name, part in parts.items():
        if name not in tensors and not part.optional:
            raise ArgumentError(f"{name} must be given for {format.scheme}; got None")
    check_finite("scales", tensors["scales"])

    plain = PlainWeight(weights, **tensors)
    if "g_idx" in tensors:
        plain = regrouped(plain, tensors["g_idx"])
    if misfit := weights.misfit(plain.tensors):
        plain = plain.generalized()
        if any(
            name in fixed for name, value in format.options.items() if value != plain.format.options[name]
        ):
            raise ArgumentError(misfit)
    return plain


def with_given_groups(parts: dict[str, Part], given: Mapping[str, object]) -> dict[str, Part]:
    """A `g_idx` allows any number of groups, which the scales then show."""
    if "g_idx" not in given or "g_idx" not in parts:
        return parts
    shape: tuple[int, ...] = getattr(given.get("scales"), "shape", ())
    count = (shape[1] or 1) if len(shape) == 2 and parts["scales"].columns else parts["scales"].shape[1]
    by_group = {
        name: replace(part, shape=(part.shape[0], count)) for name, part in parts.items() if part.columns
    }
    return parts | by_group | {"g_idx": replace(parts["g_idx"], bounds=(0, count - 1))}


def _option_for(name: str, weights: WeightFormat, n: int, k: int) -> str:
    """Names an option under which the scheme has this part, if there is one."""
    for option, values in weights.options.items():
        for value in values:
            with suppress(ArgumentError):  # not every value goes with the other options
                if name in weight_format(as_format(weights.format, **{option: value})).all_parts(n, k):
                    return f". It needs {option}={value!r}"
    return ""


def _checked_codes(weights: WeightFormat, value: object) -> torch.Tensor:
    dtype = getattr(torch, weights.code_dtype)
    codes = checked_matrix("codes", value, [dtype] if dtype.is_floating_point else INTEGERS, "N, K").detach()
    checked_shape("codes", codes)
    if not dtype.is_floating_point:
        least = -(1 << (weights.bits - 1)) if dtype.is_signed else 0
        check_range(f"codes of {weights.name}", codes, least, least + (1 << weights.bits) - 1)
    return codes.to(dtype)


def _checked_part(name: str, value: object, part: Part, format: Format, codes: torch.Tensor) -> torch.Tensor:
    dtype, raw = getattr(torch, part.dtype), [getattr(torch, each) for each in part.raw_dtypes]
    if part.from_number:
        value = _as_tensor(name, value, part)
    small = part.rows == SHARED or part.from_number  # so any device will do
    dtypes = (*(FLOATS if dtype.is_floating_point else INTEGERS), *raw)
    tensor = checked_tensor(name, value, dtypes, None, None if small else codes.device).detach()
    if tensor.shape != part.shape:
        tensor = _reshaped(name, tensor, part, format, codes)
    if tensor.dtype in raw:
        return tensor.to(codes.device)
    if part.bounds:
        check_range(name, tensor, *part.bounds)
    return tensor.to(codes.device, dtype)


def _as_tensor(name: str, value: object, part: Part) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.numel() > 1 and part.rows != SHARED:
            return value
        value = value.item() if value.numel() == 1 else value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ArgumentTypeError(f"{name} must be one number; got {value!r:.60}")
    return torch.tensor(float(value), dtype=torch.float32, device="cpu").repeat(part.shape)


def _reshaped(
    name: str, values: torch.Tensor, part: Part, format: Format, codes: torch.Tensor
) -> torch.Tensor:
    """Takes [N] and [N, 1] for each other, and one value for every row."""
    (n, k), shape = codes.shape, part.shape
    by_row = part.rows != SHARED and math.prod(shape[1:]) == 1
    if by_row and values.shape in ((), (1,), (1, 1), shape[:1], (shape[0], 1)):
        return values.reshape(-1).expand(shape[0]).reshape(shape)
    raise ArgumentError(
        f"{name} must have shape {list(shape)} for {format} with N = {n} and K = {k}; "
        f"got {list(values.shape)}"
    )
