"""A quantized layer with nothing packed: what quantizers make, packers take and the reference runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from kgen.formats import FP8_BLOCK, Format, ceil_div, group_count, scheme_of

_CHUNK_VALUES = 1 << 24  # 64 MiB a float32 temporary, and still enough to fill a GPU
_TEMPORARY_BYTES = 32  # the most that a quantizer holds for one value
_chunk_values = ContextVar("chunk_values", default=_CHUNK_VALUES)


@dataclass(frozen=True, eq=False)
class Coding:
    """How w4a4 rotates both operands and what their 16 codes stand for."""

    codebooks: torch.Tensor  # int8 [2, 16]: the weight's, then the activation's
    steps: torch.Tensor  # float32 [2]: the real value of one int8 unit in each
    permutation: torch.Tensor  # int32 [K]
    signs: torch.Tensor  # int8 [K]
    boundaries: torch.Tensor  # float32 [15], ascending: where an activation's code changes


@dataclass(frozen=True, eq=False)
class PlainWeight:
    format: Format
    codes: torch.Tensor  # [N, K] of `code_dtype`
    scales: torch.Tensor  # float32 of `scales_shape`
    zeros: torch.Tensor | None = None  # wNa16, symmetric too: int16 [N, G]
    coding: Coding | None = None  # w4a4
    g_idx: torch.Tensor | None = None  # each column's group, int32 [K]. See `scattered.regrouped`
    input_scale: torch.Tensor | None = None  # 8-bit activations: float32 [1], in place of each token's own
    levels: torch.Tensor | None = None  # nf4 and fp4: float32 [16], none beyond ±1
    global_scale: torch.Tensor | None = None  # nvfp4: float32 [N], which divides


def code_dtype(format: Format) -> torch.dtype:
    return {"int8": torch.int8, "e4m3": torch.float8_e4m3fn}.get(scheme_of(format).activation, torch.uint8)


def scales_shape(format: Format, n: int, k: int) -> tuple[int, ...]:
    scheme = scheme_of(format)
    if scheme.grouped:
        return (n, group_count(format, k))
    if scheme.scale_rule == "blocks" and format.weight_scale != "row":
        return (1,) if format.weight_scale == "tensor" else (ceil_div(n, FP8_BLOCK), ceil_div(k, FP8_BLOCK))
    return (n,)


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows whose temporaries stay small. Each starts on an fp8 scale block."""
    step = max(1, _chunk_values.get() // (width * FP8_BLOCK)) * FP8_BLOCK
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@contextmanager
def temporaries_within(size: float) -> Iterator[None]:
    """Inside, runs of rows are short enough for their temporaries to fit `size` bytes."""
    token = _chunk_values.set(min(_CHUNK_VALUES, int(size / _TEMPORARY_BYTES)))
    try:
        yield
    finally:
        _chunk_values.reset(token)


def in_groups(values: torch.Tensor, size: int) -> torch.Tensor:
    """[..., K] as [..., ceil(K / size), size], with zeros completing the last group."""
    if short := -values.shape[-1] % size:
        values = torch.nn.functional.pad(values, (0, short))
    return values.unflatten(-1, (values.shape[-1] // size, size))
