"""The kernels that a problem keeps for prompts.

A prompt has any length, and a kernel is fast only at those where its last wave is nearly full. So these are
chosen together, each for the lengths that the others serve badly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import log2

import numpy as np

from kgen.common.sizes import round_up
from kgen.kernels import space
from kgen.kernels.mainloops import Spec
from kgen.kernels.problem import Problem

TILE_STEP = 32  # tall tiles are multiples of this, so a run of so many counts needs as many of them

_LARGEST_BATCH = 256  # of tokens, or of an expert's rows: more than that is a prompt
_LENGTHS = 4  # that stand for an octave
_CHUNK_WEIGHT = 3  # servers cut long prompts into chunks of a power of two
_LEAST_GAIN = 0.003  # for which another kernel is worth compiling


def largest_batch(problem: Problem) -> int:
    return _LARGEST_BATCH * (problem.experts or 1)


def octaves(problem: Problem) -> list[int]:
    """The doublings of the largest batch, up to the last M bucket."""
    start, last = largest_batch(problem), space.m_buckets(problem)[-1]
    return [start << octave for octave in range(1, int(log2(last / start)) + 1)]


def cover(
    held: Sequence[Spec], candidates: Iterable[Spec], places: int, time: Callable[[Spec, int], float]
) -> list[Spec]:
    """Up to `places` candidates that, beside those held, leave the least mean time over all lengths."""
    specs = list(dict.fromkeys([*held, *candidates]))
    problem = specs[0].problem
    steps = np.arange(1, _LENGTHS * (len(octaves(problem)) + 1) + 1)
    exact = largest_batch(problem) * 2 ** (steps / _LENGTHS)
    lengths = [round_up(round(m), TILE_STEP) for m in exact]
    weights = np.where(steps % _LENGTHS, 1, _CHUNK_WEIGHT)
    logs = np.log([[time(spec, m) for m in lengths] for spec in specs])
    held_rows = [specs.index(spec) for spec in held]

    def with_best(rows: list[int]) -> list[int]:
        to_beat = logs[held_rows + rows].min(axis=0)
        gains = np.average(np.maximum(to_beat - logs, 0), axis=1, weights=weights)
        best = int(gains.round(6).argmax())  # rounded, so that every machine breaks a tie alike
        return [*rows, best] if gains[best] > _LEAST_GAIN else rows

    chosen: list[int] = []
    for _ in range(places):
        chosen = with_best(chosen)
    for _ in range(places):  # the first choices were made without the later ones, so each is made once more
        chosen = with_best(chosen[1:])
    return [specs[row] for row in chosen]
