"""Activations that are already quantized."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.compiler import is_compiling

from kgen.common.checks import checked_float_type, checked_tensor, described_tensor
from kgen.common.sizes import ceil_div
from kgen.errors import ArgumentError
from kgen.formats import Format, weight_format
from kgen.formats.activations.base import SCALES_IN_WORD
from kgen.formats.format import as_format


class Activation:
    """Quantized tokens with their scales, for any number of layers that take the same input.

    `values` is int8 or float8_e4m3fn [..., K], or for w4a4 uint8 [..., ceil(K / 2)] with even k in the low
    nibble. `scales` is float32 [...], one a token. fp8 with block scales takes float32 [..., ceil(K / 128)],
    or int32 [..., ceil(K / 512)] holding four UE8M0 bytes each. `dtype` is the float type that the tokens
    came from, and a layer's default output type. Nothing is copied.
    """

    __slots__ = ("_dtype", "_format", "_input_key", "_scales", "_values")

    def __init__(
        self,
        values: torch.Tensor,
        scales: torch.Tensor,
        format: str | Format,
        dtype: torch.dtype,
        **options: Any,
    ) -> None:
        format = as_format(format, **options)
        activations = weight_format(format).activations
        if not activations.quantized:
            raise ArgumentError(f"format must quantize its activations; got {format}, which takes floats")
        values = _checked("values", values, [getattr(torch, activations.value_dtype)], None)
        if values.dim() == 0 or values.shape[-1] == 0:
            raise ArgumentError(f"values must have shape [..., K] with K >= 1; got {list(values.shape)}")
        self._values = values
        self._scales = _checked_scales(scales, values, activations.group_k)
        self._format = format
        self._dtype = checked_float_type("dtype", dtype)
        self._input_key: Hashable | None = None

    @classmethod
    def _made(
        cls,
        values: torch.Tensor,
        scales: torch.Tensor,
        format: Format,
        dtype: torch.dtype,
        input_key: Hashable | None,
    ) -> Activation:
        """Wraps what kgen itself quantized, for the weights that have this `_input_key`, with no checks."""
        self = object.__new__(cls)
        self._values, self._scales, self._format, self._dtype = values, scales, format, dtype
        self._input_key = input_key
        return self

    @property
    def values(self) -> torch.Tensor:
        return self._values

    @property
    def scales(self) -> torch.Tensor:
        return self._scales

    @property
    def format(self) -> Format:
        return self._format

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def __repr__(self) -> str:
        values = self._values
        return f"Activation({self._format}, values={list(values.shape)}, {self._dtype}, {values.device})"


def _checked(
    name: str, value: object, dtypes: list[torch.dtype], device: torch.device | None
) -> torch.Tensor:
    return (described_tensor if is_compiling() else checked_tensor)(name, value, dtypes, None, device)


def _checked_scales(value: object, values: torch.Tensor, group_k: int) -> torch.Tensor:
    tokens, k = values.shape[:-1], values.shape[-1]
    dtypes = [torch.float32, torch.int32] if group_k else [torch.float32]
    scales = _checked("scales", value, dtypes, values.device)
    expected = tuple(tokens)
    if group_k:
        expected += (ceil_div(k, group_k if scales.dtype == torch.float32 else SCALES_IN_WORD * group_k),)
    elif scales.shape == (*tokens, 1):
        return scales.squeeze(-1)
    if scales.shape != expected:
        raise ArgumentError(
            f"scales of {scales.dtype} must have shape {list(expected)} for values of shape "
            f"{list(values.shape)}; got {list(scales.shape)}"
        )
    return scales
