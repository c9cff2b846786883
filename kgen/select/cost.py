"""How long a specialization should take, in microseconds.

A kernel is held up by several resources at once, of which the busiest mostly decides, and by steps
that follow one another. This module counts each in rough microseconds. cost_weights.json scales the
counts, and benchmarks/fit_cost.py fits those weights to the tuner's measurements.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

from kgen.formats import ceil_div
from kgen.kernels.mainloops import MmaSpec, Spec, WgmmaRsSpec, WgmmaSsSpec, late_trigger
from kgen.kernels.routing import busiest, likely_token_tiles, weights_read

WEIGHTS_FILE = Path(__file__).with_name("cost_weights.json")
SHARPNESS = 4  # resources combine as this norm: they overlap well, but not perfectly

Counts = dict[str, float]

# The share of an H200's SMs that clusters of a size can fill. That for 7 is a guess.
_CLUSTER_REACH = {3: 0.89, 4: 0.91, 6: 0.78, 7: 0.8}
_CYCLES = 1750  # in a microsecond
# For one operand register.
_DECODE_INSTRUCTIONS = {
    "bytes": 1.0,
    "signed": 2.5,
    "codebook": 7.0,
    "unsigned": 4.5,
    "e2m1": 5.5,
    "table": 5.5,
}


def counts(spec: Spec, m: int, sms: int) -> tuple[Counts, Counts]:
    """The resources that work side by side, and the steps that come on top."""
    problem, scheme = spec.problem, spec.problem.scheme
    tokens, channels, resident = spec.tokens, spec.channels, spec.resident
    rows = min(busiest(problem, m), tokens)
    blocks = (
        likely_token_tiles(problem, m, tokens) * ceil_div(problem.n, spec.cluster_channels) * spec.cluster
    )
    usable = int(sms * _CLUSTER_REACH.get(spec.cluster, 1.0))
    slots, share = usable * resident, ceil_div(blocks, usable)
    waves = ceil_div(blocks, slots)
    k = problem.blocks * scheme.block_k / spec.split
    row_bytes, weight_bytes = k * scheme.operand_bytes, channels * k * scheme.bits / 8
    token_bytes = rows * row_bytes
    decode = channels * row_bytes / 128 * _DECODE_INSTRUCTIONS[scheme.decoder] / 4 / _CYCLES
    tensor = max(tokens, 8) * channels * row_bytes / 8192 / _CYCLES
    dram = weights_read(problem, m) * problem.n * problem.weight_row_bytes / 3.1e6
    pair, late = spec.cluster // spec.split, late_trigger(spec, blocks, sms)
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
        "paced": late * (tensor + decode) * blocks / usable,  # two of its blocks may yet share an SM
        "doubled": (tensor + decode) * (resident > 1 and spec.cluster > 1 and 0.9 * usable < blocks < sms),
        "occupied": min(blocks / slots, 1.0),
        "split_lines": share * token_bytes / pair / 80e3 * (problem.operand_row_bytes % 128 != 0),
        "work": share * (tensor + decode),
        "token_traffic": blocks * token_bytes / pair / 6e6,
        "expansion": float(problem.preparation == "expand" and not spec.fused),
        "table": share * 0.2 * bool(scheme.decoder_bytes),
        "routed_bytes": dram * bool(problem.experts),  # none of them can be read early
    }
    if isinstance(spec, MmaSpec):
        _count_mma(spec, rows, waves, share, decode + tensor, resources, steps)
    else:
        _count_wgmma(spec, rows, waves, share, decode, tensor, resources, steps)
        # A grid that fits the card once may still land two blocks on an SM.
        steps["shared_steps"] = ceil_div(spec.steps, spec.split) * 0.02 * (resident > 1 and blocks <= sms)
    return resources, steps


def _count_mma(
    spec: MmaSpec, rows: int, waves: int, share: int, work: float, resources: Counts, steps: Counts
) -> None:
    problem = spec.problem
    rounds = ceil_div(problem.blocks, spec.warps_k)
    laps = ceil_div(rounds, spec.depth)
    one_warp = work * 4 / spec.warps_n * rounds / problem.blocks
    resources["latency"] = waves * laps * 0.6
    resources["one_warp"] = waves * one_warp
    shared_reads = share * spec.warps_n * problem.blocks * problem.scheme.fields * max(rows, 4) / 2 / _CYCLES
    resources["shared_reads"] = shared_reads
    resources["widening"] = share * work * (problem.operand == "e4m3")  # Hopper's mma.sync has no FP8
    steps["routing"] = waves * bool(problem.experts)
    steps["laps"] = waves * (laps - 1) * 0.1
    steps["ring_barriers"] = waves * laps * 0.1 * (spec.stages > 1)
    steps["serial_work"] = waves * one_warp
    steps["token_wait"] = waves * rows * problem.operand_row_bytes / 80e3 * (spec.stages == 1 and spec.staged)
    fused = spec.fused if problem.preparation else 0
    steps["own_tokens"] = shared_reads * (spec.fused and not fused)
    steps["fused"] = waves * bool(fused) * (0.3 + rows * problem.k / spec.threads / 100)
    steps["fused_work"] = share * (0, rows, max(rows, 8))[fused] * problem.k / 3e4
    steps["reduction"] = share * rows * spec.channels * spec.warps_k / 2e4


def _count_wgmma(
    spec: WgmmaRsSpec | WgmmaSsSpec,
    rows: int,
    waves: int,
    share: int,
    decode: float,
    tensor: float,
    resources: Counts,
    steps: Counts,
) -> None:
    problem = spec.problem
    own_steps = ceil_div(spec.steps, spec.split)
    slabs = own_steps * spec.step_atoms
    instructions = 4 * slabs * spec.row_tiles  # wgmmas that one warpgroup issues
    tile = spec.rows * spec.columns / 16384
    stored = tile * rows / spec.tokens
    promoted = problem.operand == "e4m3"
    resources["latency"] = waves * own_steps / (spec.weight_stages - 1) * 0.8
    resources["token_latency"] = waves * slabs / spec.stage_atoms / (spec.token_stages - 1) * 0.5
    resources["issue"] = share * instructions * spec.warpgroups * 24 / _CYCLES
    resources["one_warpgroup"] = waves * (
        instructions * 24 / _CYCLES + (decode + tensor * promoted) / spec.warpgroups
    )
    steps["barriers"] = waves * own_steps * 20 / _CYCLES
    steps["laps"] = share * own_steps / spec.weight_stages * 0.1
    steps["serial_work"] = waves * (decode + tensor) / spec.warpgroups
    steps["promotion"] = share * promoted * (tensor + slabs * spec.row_tiles * 64 / _CYCLES) / 10
    steps["staged_output"] = share * tile * bool(spec.staging)
    steps["narrow_pieces"] = share * tile * bool(spec.staging) * 16 / spec.piece_columns
    steps["slow_stores"] = share * stored * (spec.split == 1 and (not spec.staging or problem.n % 2))
    steps["gathered_output"] = share * stored * (spec.split > 1)
    steps["staging"] = float(bool(spec.staging))
    steps["split"] = waves * (spec.split > 1) * 0.5
    steps["wide_split"] = waves * (spec.split - 1) * 0.1
    steps["pair"] = (spec.pair - 1) * 0.3


def quantizer_time(spec: Spec) -> float:
    """The launch that float input needs first. It is not fitted, so that it favours no mainloop."""
    return 1.0 if spec.problem.preparation == "quantize" and not spec.fused else 0.0


@cache
def _weights() -> dict[str, Counts]:
    weights: dict[str, Counts] = json.loads(WEIGHTS_FILE.read_text())
    return weights


def estimate(spec: Spec, m: int, sms: int) -> float:
    resources, steps = counts(spec, m, sms)
    weights = _weights()[spec.mainloop]
    busy: float = sum((weights[name] * count) ** SHARPNESS for name, count in resources.items()) ** (
        1 / SHARPNESS
    )
    return quantizer_time(spec) + busy + sum(weights[name] * count for name, count in steps.items())
