"""GPTQ-for-LLaMa's `quant_cuda` kernels. Each adds `vec @ (scales * (codes - (zeros + 1)))` into `mul`.

`vec` is [..., K] and `mul` is float32 [..., N]. `mat` is int32 [K * bits / 32, N], a bit stream down each
column. `zeros` is int32 [groups, N * bits / 32], a bit stream along each row, in which a field of all ones
means 2^bits. `scales` is float32 [groups, N]. `groupsize` is a multiple of 32, or K or -1 for whole rows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kgen.compat._gptq_product import add_product

__all__ = [
    "vecquant2matmul",
    "vecquant2matmul_faster",
    "vecquant3matmul",
    "vecquant3matmul_faster",
    "vecquant4matmul",
    "vecquant4matmul_faster",
    "vecquant8matmul",
]


def vecquant2matmul(
    vec: Tensor, mat: Tensor, mul: Tensor, scales: Tensor, zeros: Tensor, groupsize: int
) -> None:
    """2-bit weights and float32 `vec`, at float32 accuracy."""
    add_product(2, torch.float32, vec, mat, mul, scales, zeros, groupsize)


def vecquant3matmul(
    vec: Tensor, mat: Tensor, mul: Tensor, scales: Tensor, zeros: Tensor, groupsize: int
) -> None:
    """3-bit weights and float32 `vec`, at float32 accuracy."""
    add_product(3, torch.float32, vec, mat, mul, scales, zeros, groupsize)


def vecquant4matmul(
    vec: Tensor, mat: Tensor, mul: Tensor, scales: Tensor, zeros: Tensor, groupsize: int
) -> None:
    """4-bit weights and float32 `vec`, at float32 accuracy."""
    add_product(4, torch.float32, vec, mat, mul, scales, zeros, groupsize)


def vecquant8matmul(
    vec: Tensor, mat: Tensor, mul: Tensor, scales: Tensor, zeros: Tensor, groupsize: int
) -> None:
    """8-bit weights and float32 `vec`, at float32 accuracy."""
    add_product(8, torch.float32, vec, mat, mul, scales, zeros, groupsize)


def vecquant2matmul_faster(
    vec: Tensor, mat: Tensor, mul: Tensor, scales: Tensor, zeros: Tensor, groupsize: int, vec_height: int
) -> None:
    """2-bit weights and float16 `vec`. `vec_height` is K / 2."""
    add_product(2, torch.float16, vec, mat, mul, scales, zeros, groupsize, vec_height)


def vecquant3matmul_faster(
    vec: Tensor, mat: Tensor, mul: Tensor, scales: Tensor, zeros: Tensor, groupsize: int, vec_height: int
) -> None:
    """3-bit weights and float16 `vec`. `vec_height` is K / 2."""
    add_product(3, torch.float16, vec, mat, mul, scales, zeros, groupsize, vec_height)


def vecquant4matmul_faster(
    vec: Tensor, mat: Tensor, mul: Tensor, scales: Tensor, zeros: Tensor, groupsize: int, vec_height: int
) -> None:
    """4-bit weights and float16 `vec`. `vec_height` is K / 2."""
    add_product(4, torch.float16, vec, mat, mul, scales, zeros, groupsize, vec_height)
