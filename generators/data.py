"""Random weights and tokens for a case, and buffers that show a stray access."""

from __future__ import annotations

from dataclasses import replace

import torch

from kgen.formats import FP8_BLOCK, round_up, scheme_of
from kgen.formats.plain import Coding, PlainWeight, code_dtype, scales_shape
from kgen.kernels.problem import Problem
from kgen.runtime.gemm import TORCH_TYPES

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


def _coding(dice: Dice, k: int) -> Coding:
    return Coding(
        codebooks=dice.integers(-128, 128, 2, 16, dtype=torch.int8),
        steps=dice.near_one(2) / 128,
        permutation=dice.normal(k).argsort().int(),
        signs=dice.integers(0, 2, k, dtype=torch.int8) * 2 - 1,
        boundaries=dice.normal(15).sort().values * k**-0.5,
    )


def _with_float_levels(dice: Dice, plain: PlainWeight) -> PlainWeight:
    """bfloat16 holds each level times its scale exactly."""
    scheme, shape = plain.format.scheme, plain.scales.shape
    powers = (1 << dice.integers(0, 5, *shape)) / 256
    if scheme == "mxfp4":
        return replace(plain, scales=powers)
    if scheme == "nvfp4":  # the least of these are subnormal in e4m3
        scales = powers * dice.integers(0, 16, *shape) / 2
        return replace(plain, scales=scales, global_scale=dice.near_one(shape[0]))
    levels = dice.integers(-64, 65, 16) / 64 if scheme_of(plain.format).decoder == "table" else None
    return replace(plain, scales=powers * dice.integers(1, 4, *shape), levels=levels)


def random_weights(dice: Dice, problem: Problem) -> PlainWeight:
    format, n, k, count = problem.format, problem.n, problem.k, 1 << problem.format.bits
    dtype, shape = code_dtype(format), scales_shape(format, n, k)
    if dtype.is_floating_point:
        codes = (100 * dice.normal(n, k)).clamp(-448, 448).to(dtype)
    else:
        low = -count // 2 if dtype.is_signed else 0
        codes = dice.integers(low, low + count, n, k, dtype=dtype)
    if problem.scale_rows != FP8_BLOCK:
        shape = (n, problem.groups)
    plain = PlainWeight(format, codes, dice.near_one(*shape) / count)
    if problem.scheme.decoder == "codebook":
        return replace(plain, coding=_coding(dice, k))
    if problem.scheme.levels:
        return _with_float_levels(dice, plain)
    if not problem.scheme.zero_points:
        return plain
    low, high = (count // 2, count // 2 + 1) if format.symmetric else (0, count)
    plain = replace(plain, zeros=dice.integers(low, high, *shape, dtype=torch.int16))
    if problem.exact:
        return plain
    # Weights that bfloat16 holds exactly leave a mainloop nothing to round, so the tolerance can be tight.
    significands = dice.integers(1, 256 // count + 1, *shape)
    return replace(plain, scales=significands * (1 << dice.integers(0, 3, *shape)) / 256)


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
