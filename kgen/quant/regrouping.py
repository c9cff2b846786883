"""Weights whose groups are not equal runs of columns: act-order, and shards cut inside a group."""

from __future__ import annotations

import torch

from kgen.common.sizes import MAX_K
from kgen.errors import ArgumentError
from kgen.formats.grouping import gathered_width
from kgen.quant.plain import PlainWeight


def positions(g_idx: torch.Tensor, size: int) -> tuple[torch.Tensor, int]:
    """Where each column goes when the groups are sorted and padded to runs of `size`, and the width."""
    sorted_groups, order = g_idx.sort(stable=True)
    counts = sorted_groups.unique_consecutive(return_counts=True)[1]
    padding = -counts % size
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
    places = torch.arange(len(g_idx), device=g_idx.device) + shifts
    return torch.empty_like(places).index_copy_(0, order, places), gathered_width(counts.tolist(), size)


def regrouped(plain: PlainWeight, g_idx: torch.Tensor) -> PlainWeight:
    """The weight whose column k is in group `g_idx[k]`, in the one form that others may assume.

    In it no group is empty or wider than group_size, and there is no `g_idx` if it would say nothing.
    """
    k = len(g_idx)
    size = plain.format.group_size or k
    places, width = positions(g_idx, size)
    runs = places // size
    sources = runs.new_empty(int(runs.max()) + 1).scatter_(0, runs, g_idx.long())
    in_order = torch.equal(runs, torch.arange(k, device=runs.device) // size)
    if width > MAX_K and not in_order:
        raise ArgumentError(f"K must be at most {MAX_K} with each group padded to {size}; got {width}")
    if plain.weights.activations.quantized and not in_order:
        raise ArgumentError(
            f"the groups of {plain.format} must be runs of {size}: only floats can be gathered"
        )
    by_group = {name: plain.tensors[name][:, sources] for name, part in plain.parts.items() if part.columns}
    return plain.replaced(None, **by_group, g_idx=None if in_order else runs.int())
