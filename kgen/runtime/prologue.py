"""Launches one prologue by itself, into tensors of its own. Callers have checked every argument."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, lru_cache
from math import prod
from typing import Any

import torch

from kgen.jit.driver import Gpu
from kgen.kernels.params import NOTHING
from kgen.kernels.problem import Problem
from kgen.kernels.prologues.base import Site, Step, scale_pitch
from kgen.runtime.arguments import TORCH_TYPES, aligned_rows
from kgen.runtime.usage import loaded_kernel


def new_block_scales(x: torch.Tensor, columns: int) -> torch.Tensor:
    """They lie token by token within a group, so that the GEMM can take them in bulk."""
    *tokens, _ = x.shape
    m = prod(tokens)
    return x.new_empty_strided((m, columns), (1, scale_pitch(m)), dtype=torch.float32).view(*tokens, columns)


class LonePrologue:
    """It loads its kernel at the first launch, so that an empty batch compiles nothing."""

    def __init__(self, gpu: Gpu, spec: Any, problem: Problem) -> None:
        activations, k = problem.activations, problem.k
        self._gpu, self._spec, self._k, self._width = gpu, spec, k, activations.width(k)
        self._dtype = getattr(torch, activations.value_dtype, TORCH_TYPES[problem.dtype])
        self._padded = spec.out_pitch(k) // self._dtype.itemsize  # so that a GEMM takes the rows with no copy
        self._columns, self._grouped = activations.scale_columns(k), problem.tokens_grouped
        self._step = lru_cache(maxsize=256)(self._new_step)

    def __call__(
        self, x: torch.Tensor, named: Mapping[str, Any], row_major: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Values and scales."""
        *tokens, width = x.shape
        m, columns = x.numel() // width, self._columns
        values = x.new_empty((*tokens, self._padded), dtype=self._dtype)
        if not self._grouped:
            scales, strides = x.new_empty(tokens, dtype=torch.float32), (1, 0)
        elif row_major:
            scales, strides = x.new_empty((*tokens, columns), dtype=torch.float32), (columns, 1)
        else:
            scales, strides = new_block_scales(x, columns), (1, scale_pitch(m))
        if m:
            x, address, pitch = aligned_rows(x, m, width)
            self._step(m, strides)(address, pitch, NOTHING, values.data_ptr(), scales.data_ptr(), named)
        return values if self._padded == self._width else values[..., : self._width], scales

    def _new_step(self, m: int, strides: tuple[int, int]) -> Step:
        launch = loaded_kernel(self._gpu, self._spec)
        step: Step = self._spec.step(Site(launch, self._gpu.sm_count, m, m, self._k, self._columns, *strides))
        return step


lone = cache(LonePrologue)
