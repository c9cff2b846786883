"""Tensor-parallel layers on torch.distributed. Each rank is given the whole weight, and keeps its shard."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from kgen.common.checks import FLOATS, checked_tensor
from kgen.common.sizes import MAX_N, ceil_div, checked_size
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.nn import Linear, _Product, autocast
from kgen.ops.products import linear
from kgen.weight import Weight

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]


class ColumnParallelLinear(Linear):
    """Each rank takes all of x and gives outputs `start:stop`, or with `gather_output` all of them.

    Shards are as equal as cuts at multiples of `multiple_of` allow: give it the width of a head.
    """

    def __init__(
        self,
        w: Weight,
        bias: torch.Tensor | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        multiple_of: int = 1,
        gather_output: bool = False,
    ) -> None:
        shards = _shards(w, bias, 0, group, multiple_of)
        start, stop = shards[dist.get_rank(group)]
        super().__init__(w.shard(0, start, stop), None if bias is None else bias[start:stop])
        self.start, self.stop = start, stop
        self._group, self._gathers, self._widths = group, gather_output, [b - a for a, b in shards]

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        y = super().forward(x)
        if not self._gathers:
            return y
        padded = torch.nn.functional.pad(y, (0, max(self._widths) - y.shape[-1]))  # all_gather wants equals
        parts = [torch.empty_like(padded) for _ in self._widths]
        parts[dist.get_rank(self._group)] = padded  # so that asking for a gradient still meets the error
        dist.all_gather([part.detach() for part in parts], padded.detach().clone(), self._group)
        return torch.cat([part[..., :width] for part, width in zip(parts, self._widths)], -1)


class RowParallelLinear(Linear):
    """Each rank takes inputs `start:stop`, as a ColumnParallelLinear gives them, and gets the whole output.

    The ranks' products are summed in float32, and rounded once.
    """

    def __init__(
        self,
        w: Weight,
        bias: torch.Tensor | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        multiple_of: int = 1,
    ) -> None:
        start, stop = _shards(w, bias, 1, group, multiple_of)[dist.get_rank(group)]
        super().__init__(w.shard(1, start, stop), bias)
        self.start, self.stop = start, stop
        self._group, self._adds_bias = group, start == 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        x = autocast(x)
        y = linear(x, self.weight, self.bias if self._adds_bias else None, out_dtype=torch.float32)
        dist.all_reduce(y.detach(), group=self._group)
        return y.to(x.dtype)

    def _products(self, dtypes: Sequence[torch.dtype]) -> list[_Product]:
        return [each._replace(out_dtype=torch.float32) for each in super()._products(dtypes)]


def _shards(
    w: Weight, bias: torch.Tensor | None, dim: int, group: dist.ProcessGroup | None, multiple_of: int
) -> list[tuple[int, int]]:
    """Every rank's (start, stop)."""
    if not isinstance(w, Weight):
        raise ArgumentTypeError(f"w must be a kgen.Weight; got {type(w).__name__}")
    if bias is not None:
        checked_tensor("bias", bias, FLOATS, w.shape[:1], w.device)
    step, size = checked_size("multiple_of", multiple_of, 1, MAX_N), w.shape[dim]
    if not dist.is_available() or not dist.is_initialized() or dist.get_rank(group) < 0:
        raise ArgumentError(
            "group must include this process: call torch.distributed.init_process_group first"
        )
    ranks, units = dist.get_world_size(group), ceil_div(size, step)
    if units < ranks:
        raise ArgumentError(f"w must have a share for each of {ranks} ranks; got {size} in steps of {step}")
    cuts = [min(units * rank // ranks * step, size) for rank in range(ranks + 1)]
    return list(zip(cuts, cuts[1:]))
