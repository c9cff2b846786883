"""Layers whose groups are not equal runs of columns: act-order, and shards cut inside a group."""

from __future__ import annotations

from dataclasses import replace

import torch

from kgen.errors import ArgumentError
from kgen.formats import MAX_K
from kgen.formats.grouping import gathered_width
from kgen.formats.plain import PlainWeight


def positions(g_idx: torch.Tensor, size: int) -> tuple[torch.Tensor, int]:
    """Where each column goes when the groups are sorted and padded to runs of `size`, and the width."""
    sorted_groups, order = g_idx.sort(stable=True)
    counts = sorted_groups.unique_consecutive(return_counts=True)[1]
    padding = -counts % size
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
    places = torch.arange(len(g_idx), device=g_idx.device) + shifts
    return torch.empty_like(places).index_copy_(0, order, places), gathered_width(counts.tolist(), size)


def regrouped(layer: PlainWeight, g_idx: torch.Tensor) -> PlainWeight:
    """The layer whose column k has scale and zero point `g_idx[k]`, in the one form that others may assume.

    In it no group is empty or wider than group_size, and `g_idx` is None if it would say nothing.
    """
    k = len(g_idx)
    size = layer.format.group_size or k
    places, width = positions(g_idx, size)
    runs = places // size
    sources = runs.new_empty(int(runs.max()) + 1).scatter_(0, runs, g_idx.long())
    in_order = torch.equal(runs, torch.arange(k, device=runs.device) // size)
    if width > MAX_K and not in_order:
        raise ArgumentError(f"K must be at most {MAX_K} with each group padded to {size}; got {width}")
    scales, zeros = layer.scales[:, sources], None if layer.zeros is None else layer.zeros[:, sources]
    return replace(layer, scales=scales, zeros=zeros, g_idx=None if in_order else runs.int())
