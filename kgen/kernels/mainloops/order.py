"""The order in which a kernel adds up a dot product. Two kernels of one order give the same bits.

Any change to how slices are cut changes a batch-invariant problem's bits.
"""

from __future__ import annotations

from typing import NamedTuple

from kgen.common.sizes import ceil_div, round_up
from kgen.kernels.problem import Problem

# What one instruction adds at once, and how it rounds. The order of its own products does not show.
INTEGERS = "integers"  # which are exact, however they are shared out
HALVES = (
    "halves"  # the first or the second 32 bytes of a field. On 16-bit operands mma.sync rounds as wgmma does
)
ALTERNATE = "alternate"  # every other 8 bytes of a field, on mma.sync
WGMMA_FP8 = "wgmma_fp8"  # which keeps fewer bits than mma.sync does

# The weight rows that fill a card at few tokens, counting each once for every slice.
MMA_ROWS = 24576  # three warps of 16 for each quarter of an SM
WGMMA_ROWS = 8192  # a tile of 64 for each SM

_LIKELY_EXPERTS = 4  # that one token meets
_MOST_SLICES = 8
_STEPS = (512, 256)  # of K, that pipelines like to take at a time


class Slices(NamedTuple):
    """Runs of K that are each accumulated from zero, and then added first to last."""

    number: int
    blocks: int  # of each but the last, which may have fewer


class Order(NamedTuple):
    products: str
    run_k: (
        int  # the weights whose MMA result is scaled and added at once, or 0 where only operands are scaled
    )
    slices: Slices | None  # None where the whole sum is exact


def slices_of(problem: Problem, rows_that_fill: int) -> Slices | None:
    """Few tokens need slices to fill a card, and many pay to add them up, so these are the fewest that do."""
    if problem.rounds_weights:
        return None
    rows, number = problem.n * (min(problem.experts, _LIKELY_EXPERTS) or 1), 1
    while rows * number < rows_that_fill and number < _MOST_SLICES and least_k(2 * number) <= problem.k:
        number *= 2
    return cut(problem, number)


def least_k(number: int) -> int:
    """Adding up many slices costs more for each, so they must be longer to be worth it."""
    return 128 * number**2


def cut(problem: Problem, number: int) -> Slices:
    """In whole steps, if that makes them at most a seventh longer. In fewer slices, if one would be empty."""
    least = ceil_div(problem.blocks, number)
    for step in (*_STEPS, 1):
        blocks = round_up(least, ceil_div(step, problem.weights.block_k))
        if 7 * blocks <= 8 * least and (number - 1) * blocks < problem.blocks:
            return Slices(number, blocks)
    return cut(problem, number // 2)
