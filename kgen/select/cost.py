"""How long a specialization should take, in microseconds.

A kernel is held up by several resources at once, of which the busiest mostly decides, and by steps
that follow one another. This module counts each in rough microseconds. cost_weights.json scales the
counts, and benchmarks/fit_cost.py fits those weights to the tuner's measurements on Hopper. Another
card's published rates, from kernels/cards.py, then take the place of Hopper's.
"""

from __future__ import annotations

import json
import math
from functools import cache
from pathlib import Path

from kgen.common.sizes import ceil_div
from kgen.jit.program import HOPPER
from kgen.kernels.cards import CardFacts, card_of
from kgen.kernels.mainloops import Spec
from kgen.kernels.mainloops.work import CYCLES, Counts, Work
from kgen.kernels.routing import busiest, likely_token_tiles, weights_read

WEIGHTS_FILE = Path(__file__).parent / "data" / "cost_weights.json"
SHARPNESS = 4  # resources combine as this norm: they overlap well, but not perfectly

# The share of an H200's SMs that clusters of a size can fill. That for 7 is a guess.
_CLUSTER_REACH = {3: 0.89, 4: 0.91, 6: 0.78, 7: 0.8}


def counts(spec: Spec, m: int, sms: int) -> tuple[Counts, Counts]:
    """The resources that work side by side, and the steps that come on top, on Hopper."""
    if own := spec.counts_on(card_of(HOPPER, sms), m):
        return own
    problem, weights = spec.problem, spec.problem.weights
    tokens, channels, resident = spec.tokens, spec.channels, spec.resident
    rows = min(busiest(problem, m), tokens)
    blocks = (
        likely_token_tiles(problem, m, tokens) * ceil_div(problem.n, spec.cluster_channels) * spec.cluster
    )
    usable = int(sms * _CLUSTER_REACH.get(spec.cluster, 1.0))
    slots, share = usable * resident, ceil_div(blocks, usable)
    waves = ceil_div(blocks, slots)
    k = problem.blocks * weights.block_k / spec.split
    row_bytes, weight_bytes = k * problem.activations.operand_bytes, channels * k * weights.bits / 8
    token_bytes = rows * row_bytes
    decode = channels * row_bytes / 128 * spec.decode_instructions / 4 / CYCLES
    tensor = max(tokens, 8) * channels * row_bytes / 8192 / CYCLES
    dram = weights_read(problem, m) * problem.n * problem.weight_row_bytes / 3.1e6
    pair, late = spec.cluster // spec.split, spec.late_trigger(blocks, sms)
    resources = {
        "dram": dram,
        "l2": blocks * (weight_bytes + token_bytes / pair) / 6e6,
        "loads": share * (weight_bytes + token_bytes) / 80e3,
        "tensor": share * tensor,
        "decode": share * decode,
    }
    steps = {
        "start": 1.0,
        "waves": waves - 1.0,
        "alone": float(resident == 1),  # the next kernel cannot start early,
        "crowded": float(resident > 1 and blocks > sms * (resident - 1)),  # or not all of it
        "uneven": share * (tensor + decode) * (resident > 1 and blocks < slots and not late),
        "late_trigger": late * (tensor + decode) * blocks / usable,  # two of its blocks may yet share an SM
        "doubled": (tensor + decode) * (resident > 1 and spec.cluster > 1 and 0.9 * usable < blocks < sms),
        "occupied": min(blocks / slots, 1.0),
        "split_lines": share * token_bytes / pair / 80e3 * (problem.operand_row_bytes % 128 != 0),
        "work": share * (tensor + decode),
        "token_traffic": blocks * token_bytes / pair / 6e6,
        "expansion": float(problem.expands and not spec.takes_last_prologue),
        "table": share * 0.2 * bool(weights.decoder_bytes),
        "routed_bytes": dram * bool(problem.experts),  # none of them can be read early
    }
    spec.count(Work(rows, blocks, sms, waves, share, decode, tensor), resources, steps)
    return resources, steps


def quantizer_time(spec: Spec) -> float:
    """The launch that float input needs first. It is not fitted, so that it favours no mainloop."""
    return 1.0 if len(spec.problem.activations.prologues) == 1 and not spec.takes_floats else 0.0


@cache
def _weights() -> dict[str, Counts]:
    weights: dict[str, Counts] = json.loads(WEIGHTS_FILE.read_text())
    return weights


def estimate(spec: Spec, m: int, sms: int) -> float:
    if own := spec.counts_on(card := card_of(spec.arch, sms), m):
        return total(spec, *own)
    on_hopper = total(spec, *counts(spec, m, sms))
    if spec.arch == HOPPER:
        return on_hopper
    return on_hopper + max(0.0, _roofline(spec, m, card) - _roofline(spec, m, card_of(HOPPER, sms)))


def _roofline(spec: Spec, m: int, card: CardFacts) -> float:
    """The least time that a card's memory and tensor cores allow. It is the same for tiles of one height."""
    problem = spec.problem
    products = likely_token_tiles(problem, m, spec.tokens) * max(spec.tokens, 8) * problem.n * problem.k
    dram = card.dram_microseconds(weights_read(problem, m) * problem.n * problem.weight_row_bytes)
    return math.hypot(dram, card.mma_microseconds(problem.operand, products) / card.sms)


def total(spec: Spec, resources: Counts, steps: Counts) -> float:
    weights = _weights()[spec.mainloop]
    busy: float = sum((weights[name] * count) ** SHARPNESS for name, count in resources.items()) ** (
        1 / SHARPNESS
    )
    return quantizer_time(spec) + busy + sum(weights[name] * count for name, count in steps.items())
