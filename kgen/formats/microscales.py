"""The one-byte scales of mxfp4 (UE8M0) and nvfp4 (e4m3), to and from float32."""

from __future__ import annotations

import torch

from kgen.formats import Format

UE8M0 = tuple(dict.fromkeys((torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8))))


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """float32, from UE8M0 bytes. Byte 0 is a subnormal, and byte 255 is not finite."""
    return (exponents.view(torch.uint8).int() << 23).clamp_min(1 << 22).view(torch.float32)


def from_bytes(format: Format, stored: torch.Tensor) -> torch.Tensor:
    return powers_of_two(stored) if format.scheme == "mxfp4" else stored.view(torch.float8_e4m3fn).float()


def to_bytes(format: Format, scales: torch.Tensor) -> torch.Tensor:
    """Exact only for values that `from_bytes` can give. The sign is dropped."""
    if format.scheme == "mxfp4":
        return (scales.view(torch.int32) >> 23).to(torch.uint8)
    return scales.abs().to(torch.float8_e4m3fn).view(torch.uint8)
