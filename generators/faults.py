"""Says where a kernel's result is wrong."""

from __future__ import annotations

import torch


def first_wrong(what: str, wrong: torch.Tensor, got: torch.Tensor, expected: torch.Tensor) -> str | None:
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} {what} are wrong; at {list(at)} it gave "
        f"{got[at].item()} for {expected[at].item()}"
    )


def differing_bits(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[got.itemsize]
    return got.view(integers) != expected.view(integers)


def beyond_rounding(got: torch.Tensor, expected: torch.Tensor, slack: torch.Tensor) -> torch.Tensor:
    """Where `got` is further from a wider `expected` than `slack` and one rounding can take it."""
    limits = torch.finfo(got.dtype)
    rounding = expected.abs().clamp(min=limits.tiny) * limits.eps / 2
    return ~((got - expected).abs() <= slack + rounding) & (
        got != expected.to(got.dtype)
    )  # as in an overflow
