"""Activations that are already quantized."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from kgen.common.checks import checked_float_type, checked_tensor
from kgen.errors import ArgumentError
from kgen.formats import FP8_BLOCK, Format, as_format, ceil_div, scheme_of

VALUE_TYPES = {"codebook": torch.uint8, "int8": torch.int8, "e4m3": torch.float8_e4m3fn}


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
        kind = scheme_of(format).activation
        if kind not in VALUE_TYPES:
            raise ArgumentError(f"format must quantize its activations; got {format}, which takes floats")
        values = checked_tensor("values", values, [VALUE_TYPES[kind]])
        if values.dim() == 0 or values.shape[-1] == 0:
            raise ArgumentError(f"values must have shape [..., K] with K >= 1; got {list(values.shape)}")
        self._values = values
        self._scales = _checked_scales(scales, values, kind == "e4m3" and format.activation_scale == "block")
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


def _checked_scales(value: object, values: torch.Tensor, by_block: bool) -> torch.Tensor:
    tokens, k = values.shape[:-1], values.shape[-1]
    dtypes = [torch.float32, torch.int32] if by_block else [torch.float32]
    scales = checked_tensor("scales", value, dtypes, device=values.device)
    expected = tuple(tokens)
    if by_block:
        expected += (ceil_div(k, FP8_BLOCK if scales.dtype == torch.float32 else 4 * FP8_BLOCK),)
    elif scales.shape == (*tokens, 1):
        return scales.squeeze(-1)
    if scales.shape != expected:
        raise ArgumentError(
            f"scales of {scales.dtype} must have shape {list(expected)} for values of shape "
            f"{list(values.shape)}; got {list(scales.shape)}"
        )
    return scales
