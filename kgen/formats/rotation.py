"""w4a4's rotation: a permutation, signs, and a Sylvester Hadamard transform of each block."""

from __future__ import annotations

import torch


def seeded_rotation(k: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """The permutation and signs that OrbitQuant derives from a seed, on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    permutation = torch.randperm(k, generator=generator, device="cpu")
    coins = torch.randint(0, 2, (k,), generator=generator, dtype=torch.int8, device="cpu")
    return permutation.int(), 2 * coins - 1


def hadamard(rows: torch.Tensor, size: int) -> torch.Tensor:
    """The unnormalized transform of each run of `size` values, nearest pairs first."""
    shape = rows.shape
    for level in range(size.bit_length() - 1):
        low, high = rows.reshape(rows.numel() >> (level + 1), 2, 1 << level).unbind(1)
        rows = torch.stack((low + high, low - high), dim=1)
    return rows.reshape(shape)


def unrotate(rows: torch.Tensor, permutation: torch.Tensor, signs: torch.Tensor, size: int) -> torch.Tensor:
    signed = hadamard(rows, size) * size**-0.5 * signs
    return torch.empty_like(signed).index_copy_(-1, permutation.long(), signed)
