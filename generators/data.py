"""Random weights and tokens for a case, and buffers that show a stray access."""

from __future__ import annotations

import torch

from kgen.common.sizes import round_up
from kgen.formats.activations.e4m3 import FP8_BLOCK
from kgen.kernels.problem import Problem
from kgen.quant.plain import PlainWeight
from kgen.runtime.arguments import TORCH_TYPES

POISON = 0xFF  # a NaN in every float type


class Dice:
    """Seeded random tensors, made where they are needed."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self.device, dtype=dtype)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def near_one(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device) + 0.5


def random_weights(dice: Dice, problem: Problem) -> PlainWeight:
    tensors = problem.weights.random(dice, problem.n, problem.k) | problem.activations.random(dice, problem.k)
    return PlainWeight(problem.weights, **tensors)


def random_tokens(dice: Dice, problem: Problem, m: int) -> torch.Tensor:
    """Each token, and each run of 128 values in it, has a size of its own."""
    sizes = dice.near_one(m, problem.k // FP8_BLOCK + 1).repeat_interleave(FP8_BLOCK, 1)[:, : problem.k]
    return (dice.normal(m, problem.k) * sizes * dice.near_one(m, 1)).to(TORCH_TYPES[problem.dtype])


class Guarded:
    """A poisoned matrix, with poison before it, after it and, if `gaps`, between its rows."""

    _MARGIN = 256

    def __init__(
        self, rows: int, width: int, dtype: torch.dtype, device: torch.device, gaps: bool, spare_rows: int = 0
    ) -> None:
        pitch = round_up(width * dtype.itemsize, 16) + 16 if gaps else width * dtype.itemsize
        size = 2 * self._MARGIN + (rows + spare_rows) * pitch
        self._bytes = torch.full((size,), POISON, dtype=torch.uint8, device=device)
        self._inside = self._bytes[self._MARGIN :][: rows * pitch].view(rows, pitch)[
            :, : width * dtype.itemsize
        ]
        self.matrix = self._bytes[self._MARGIN :][: rows * pitch].view(dtype).view(rows, -1)[:, :width]

    def margins_intact(self) -> torch.Tensor:
        """A boolean that stays on the device, so that asking does not wait for it."""
        return (self._bytes != POISON).sum() == (self._inside != POISON).sum()


def laid_out(x: torch.Tensor, gaps: bool) -> torch.Tensor:
    """A copy that ends where its allocation does, or else one with poison after every row."""
    return Guarded(len(x), x.shape[1], x.dtype, x.device, gaps).matrix.copy_(x) if gaps else x.clone()
