"""Experts that each have their own act-order, though a stack's kernels know only one order of columns.

Each matrix is stored with its columns sorted by group. The down projection's input then has to come in that
order, so the gate's and the up projection's rows are moved to match. Their own input is gathered by choice.
"""

from __future__ import annotations

import torch

from kgen.errors import ArgumentError
from kgen.models.expert_weights import with_rows
from kgen.ops.moe import moe
from kgen.weight import Weight

Tensor = torch.Tensor


def is_reordered(w: Weight) -> bool:
    return "columns" in w._tensors


def sorted_expert(gate: Weight, up: Weight, down: Weight) -> tuple[Weight, Weight, Weight, Tensor]:
    """The same expert with no act-order, and the order in which it takes a token's columns."""
    (gate, order), (up, up_order), (down, inner_order) = map(_sorted_columns, (gate, up, down))
    if not torch.equal(order, up_order):
        raise ArgumentError("an expert's gate and up projections must have the same g_idx; got two")
    return with_rows(gate, inner_order), with_rows(up, inner_order), down, order.int()


def _sorted_columns(w: Weight) -> tuple[Weight, Tensor]:
    in_order = torch.arange(w.shape[1], device=w.device)
    if not is_reordered(w):
        return w, in_order
    plain = w._plain()
    groups, order = plain.tensors["g_idx"].sort(stable=True)
    if (groups != in_order // w.format.group_size).any():
        raise ArgumentError(f"an expert's g_idx must give each group {w.format.group_size} columns")
    return Weight._from_plain(plain.replaced(codes=plain.codes[:, order], g_idx=None)), order


def reordered_moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    orders: Tensor,
    experts: Tensor,
    weights: Tensor,
    activation: str,
) -> Tensor:
    """`orders` is [E, K]. Each choice becomes a token with one expert."""
    top_k = experts.shape[1]
    gathered = x[:, None].expand(-1, top_k, -1).gather(2, orders[experts.clamp_min(0)])
    return moe(gathered, gate_up, down, experts[..., None], weights[..., None], activation=activation).sum(1)
