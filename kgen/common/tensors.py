"""Small operations on tensors that formats share. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kgen.common.lazy import torch
from kgen.errors import ArgumentError

TINY = 2.0**-126  # the least normal float32

_CHUNK_VALUES = 1 << 24  # 64 MiB a float32 temporary, and still enough to fill a GPU
_CHUNK_ROWS = 128  # no block of scales or tile of codes is cut by a multiple of this
_TEMPORARY_BYTES = 32  # the most that a quantizer holds for one value
_chunk_values = ContextVar("chunk_values", default=_CHUNK_VALUES)


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows whose temporaries stay small."""
    step = max(1, _chunk_values.get() // (width * _CHUNK_ROWS)) * _CHUNK_ROWS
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


def spread(by_group: torch.Tensor, size: int, k: int) -> torch.Tensor:
    """[..., groups] as [..., K]."""
    return by_group.repeat_interleave(size, -1)[..., :k]


def to_nibbles(codes: torch.Tensor) -> torch.Tensor:
    pairs = in_groups(codes, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def from_nibbles(values: torch.Tensor, k: int) -> torch.Tensor:
    return torch.stack((values & 15, values >> 4), dim=-1).flatten(-2)[..., :k]


def largest_magnitude(values: torch.Tensor) -> torch.Tensor:
    """float32 [1], with no temporary of `values`' size."""
    return torch.stack(torch.aminmax(values)).abs().amax(0, keepdim=True).float()


def check_range(name: str, values: torch.Tensor, least: int, most: int) -> None:
    low, high = (int(end) for end in torch.aminmax(values))
    if low < least or high > most:
        raise ArgumentError(f"{name} must be from {least} to {most}; got values from {low} to {high}")


def check_finite(name: str, values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise ArgumentError(f"{name} must be finite in float32; got NaN or infinity")


def check_divisor(name: str, values: torch.Tensor) -> None:
    """So that its reciprocal is an ordinary float32 too."""
    if (wrong := values[~((values >= TINY) & (values <= 1 / TINY))]).numel():
        raise ArgumentError(f"{name} must be positive, from 2^-126 to 2^126; got {wrong[0].item()}")
