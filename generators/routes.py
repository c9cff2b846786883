"""Routings that test a stack: with empty, skewed and ragged experts, and tokens that nobody takes."""

from __future__ import annotations

from itertools import accumulate

import torch

from kgen.kernels.problem import INDEXED_TOKENS, Problem

# Each expert's share of the tokens. In the second, the first and the last few are left out.
_SHARES = ((3, 0, 5, 1, 4), (0, 11, 0, 0, 1), (0, 0, 0, 0, 13), (13, 0, 0, 0, 0), (2, 3, 3, 3, 2))


def routed(problem: Problem, m: int, turn: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel's `routes`, and each token's expert, or -1."""
    shares = [_SHARES[turn % len(_SHARES)][expert % len(_SHARES[0])] for expert in range(problem.experts)]
    if problem.routing == "indices":
        owners = ((torch.arange(m) // INDEXED_TOKENS * 3 + turn) % problem.experts).int()
        return owners, owners
    if problem.routing == "choices":
        choices = (torch.arange(m) * 3 + turn) % (problem.experts + 2) - 1
        return choices if turn % 2 else choices.int(), choices.masked_fill(choices == problem.experts, -1)
    if problem.routing == "counts":
        room = m // problem.experts
        routes = [min(room, -(-room * share // 4)) for share in shares]
        spans = [(expert * room, expert * room + count) for expert, count in enumerate(routes)]
    else:
        spare = m // 8 * (turn % len(_SHARES) == 1)
        ends = [spare + (m - 2 * spare) * end // max(1, sum(shares)) for end in accumulate(shares)]
        routes = [spare, *ends]
        spans = list(zip(routes, ends))
    owners = torch.full((m,), -1)
    for expert, (first, end) in enumerate(spans):
        owners[first:end] = expert
    return torch.tensor(routes, dtype=torch.int32), owners
