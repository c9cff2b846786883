"""Checks the kernels that run round a GEMM."""

from __future__ import annotations

from dataclasses import replace

import torch

from generators.case import GATHER, NORM, QUANTIZER, ROUTER, helper_kernels
from generators.data import Dice, laid_out, random_tokens, random_weights
from generators.faults import beyond_rounding, differing_bits, first_wrong
from kgen import Weight, quantize_activation, rms_norm
from kgen.common.checks import FLOATS
from kgen.common.sizes import round_up
from kgen.kernels.params import NOTHING
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import GatherSpec
from kgen.kernels.prologues.base import Site
from kgen.quant import reference
from kgen.runtime.arguments import aligned_rows
from kgen.runtime.devices import required_gpu
from kgen.runtime.moe import combined
from kgen.runtime.prologue import LonePrologue
from kgen.runtime.usage import loaded_kernel

_FLOAT32_SLACK = 2e-6  # of a few float32 operations, as a share of their operands


def _check_quantizer(problem: Problem, device: torch.device, seed: int, crowd: bool) -> str | None:
    dice = Dice(seed, device)
    plains = [plain := random_weights(dice, problem)]
    if "input_scale" in problem.activations.parts(problem.k):  # small enough for some to saturate
        plains.append(plain.replaced(input_scale=dice.near_one(1) / (64 if problem.operand == "i8" else 256)))
    # With more tokens than the card has room for, one block takes all of a token's spans.
    for turn, m in enumerate((1, 2, 5, 601) if crowd else (1, 2, 5)):
        x = random_tokens(dice, problem, m)
        x[2:3] = 0
        for plain in plains:
            got = quantize_activation(laid_out(x, gaps=turn % 2 == 1), Weight._from_plain(plain))
            for what, found in problem.activations.disagreeing(
                got.values, got.scales, x, plain.tensors
            ).items():
                if fault := first_wrong(what, *found):
                    return f"at M = {m}, {fault}"
    return None


def _check_gather(problem: Problem, device: torch.device, seed: int, crowd: bool) -> str | None:
    dice, width = Dice(seed, device), round_up(problem.k + problem.k // 4, 8)
    columns = dice.normal(width).argsort().int()
    columns[columns >= problem.k] = -1
    gather = LonePrologue(
        required_gpu(device), GatherSpec(problem.arch, problem.k), replace(problem, k=width)
    )
    for turn, m in enumerate((1, 2, 5, 601) if crowd else (1, 2, 5)):
        x = random_tokens(dice, problem, m)
        got, _ = gather(laid_out(x, gaps=turn % 2 == 1), {"columns": columns.data_ptr()})
        expected = x[:, columns].masked_fill(columns < 0, 0)
        if fault := first_wrong("values", differing_bits(got, expected), got, expected):
            return f"at M = {m}, {fault}"
    return None


def _check_norm(problem: Problem, device: torch.device, seed: int, crowd: bool) -> str | None:
    dice = Dice(seed, device)
    w = Weight._from_plain(random_weights(dice, problem))
    for turn, m in enumerate((1, 2, 5, 601) if crowd else (1, 2, 5)):
        x, other = (laid_out(random_tokens(dice, problem, m), gaps) for gaps in (turn == 1, turn == 2))
        residual, gain = other if turn else None, dice.normal(problem.k).to(FLOATS[(turn + seed) % 3])
        total = x + other if turn else x
        expected, _ = reference.rms_norm(total.double(), gain, 1e-3, None)
        y, made = (rms_norm(x, gain, 1e-3, residual=residual, quantize_for=each) for each in (None, w))
        pairs = {}
        if turn:
            (y, pairs["sums"]), (made, pairs["fused sums"]) = (
                (y[0], (y[1], total)),
                (made[0], (made[1], total)),
            )
        if problem.activations.quantized:
            apart = quantize_activation(y, w)
            pairs |= {"values": (made.values, apart.values), "scales": (made.scales, apart.scales)}
        faults = [
            first_wrong("outputs", beyond_rounding(y, expected, expected.abs() * _FLOAT32_SLACK), y, expected)
        ]
        faults += [first_wrong(what, differing_bits(*pair), *pair) for what, pair in pairs.items()]
        if fault := next(filter(None, faults), None):
            return f"at M = {m}, {fault}"
    return None


def _check_router(problem: Problem, device: torch.device, seed: int, crowd: bool) -> str | None:
    """Sorts tokens, and combines them as they are, as if every expert changed nothing."""
    dice, gpu, count = Dice(seed, device), required_gpu(device), problem.experts
    _, sort = helper_kernels(problem, ROUTER)
    for turn, (m, top_k) in enumerate([(1, 1), (3, 9), (70, 2), *[(2500, 8)] * crowd]):
        x, choices = random_tokens(dice, problem, m), m * top_k
        experts = dice.integers(-1, count + 1, m, top_k, dtype=(torch.int32, torch.int64)[turn % 2])
        experts[1::5] += (turn % 2) << 32  # whose low halves name experts
        named = (experts >= 0) & (experts < count)
        weights = dice.normal(m, top_k).masked_fill(~named, torch.nan).to(FLOATS[(turn + seed) % 3])
        offsets, places = (experts.new_empty(size, dtype=torch.int32) for size in (count + 1, choices))
        rows = x.new_empty(choices, sort.out_pitch(problem.k) // x.itemsize)
        step = sort.step(Site(loaded_kernel(gpu, sort), gpu.sm_count, m, choices, problem.k, 0, 1, choices))
        routing = experts.data_ptr(), offsets.data_ptr(), places.data_ptr(), experts.itemsize == 8
        x, address, pitch = aligned_rows(x, m, problem.k)
        step(address, pitch, NOTHING, rows.data_ptr(), 0, {"routing": routing})

        owners = torch.bucketize(places, offsets, right=True).view(m, top_k) - 1
        wanted = experts.masked_fill(~named, -1)
        y = combined(gpu, rows[:, : problem.k].contiguous(), places.data_ptr(), experts, weights, count)
        factors = weights.double().masked_fill(~named, 0)
        expected = x * factors.sum(1, keepdim=True)
        slack = x.abs() * factors.abs().sum(1, keepdim=True) * _FLOAT32_SLACK
        fault = first_wrong("choices' experts", owners != wanted, owners, wanted)
        if fault := fault or first_wrong("outputs", beyond_rounding(y, expected, slack), y, expected):
            return f"at M = {m}, {fault}"
    return None


CHECKS = {QUANTIZER: _check_quantizer, GATHER: _check_gather, NORM: _check_norm, ROUTER: _check_router}
