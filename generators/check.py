"""Runs a case and compares it with the PyTorch reference."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from generators.case import Case
from generators.data import Dice, laid_out, random_tokens, random_weights
from generators.shapes import token_counts
from generators.trial import Trial
from kgen import Weight, quantize_activation
from kgen.common.sizes import round_up
from kgen.jit.driver import Gpu
from kgen.kernels.mainloops import Spec
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import GatherSpec
from kgen.runtime.devices import gpu_for, required_gpu
from kgen.runtime.prologue import LonePrologue

_FEW_SMS = 2  # so that a handful of tiles is enough to send a persistent block round its loop
_CROWD_VALUES = 1 << 25  # the most tokens times K that a run may take
# How far a float accumulator may stray, as a share of the outputs' RMS. Hopper truncates FP8's to 14 bits.
_SLACK = {"bf16": 2**-10, "f16": 2**-10, "i8": 2**-10, "e4m3": 2**-7}


def with_few_sms(gpu: Gpu) -> Gpu:
    return gpu.limited_to(_FEW_SMS)


def _first_wrong(what: str, wrong: torch.Tensor, got: torch.Tensor, expected: torch.Tensor) -> str | None:
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} {what} are wrong; at {list(at)} it gave "
        f"{got[at].item()} for {expected[at].item()}"
    )


def _differing_bits(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[got.itemsize]
    return got.view(integers) != expected.view(integers)


def _check_gemm(spec: Spec, device: torch.device, seed: int, crowd: bool) -> str | None:
    gpu = required_gpu(device)
    runs = [(with_few_sms(gpu), m) for m in token_counts(spec)]
    if crowd:
        tokens = min(2 * gpu.sm_count * spec.tokens + 3, _CROWD_VALUES // spec.problem.k)
        runs.append((gpu, tokens))
    trial = Trial(spec, max(m for _, m in runs), Dice(seed, device), device)
    problem = spec.problem
    stray = trial.products.square().mean().sqrt() * _SLACK[problem.operand]
    for turn, (share, m) in enumerate(runs):
        out, expected = trial.run(share, m, turn), trial.expected(m, turn)
        y = out.matrix
        if problem.accumulator == "int" and problem.epilogue.exact:
            wrong = _differing_bits(y, expected.to(y.dtype))
        else:
            limits = torch.finfo(y.dtype)
            rounding = expected.abs().clamp(min=limits.tiny) * limits.eps / 2
            wrong = ~((y - expected).abs() <= trial.slack(m, turn, stray) + rounding)
            wrong &= y != expected.to(y.dtype)  # a gate's product can overflow float16
        wrong = torch.where(expected.isnan(), ~y.isnan(), wrong)  # the poison is NaN
        if wrong.any() | ~out.margins_intact():
            return (
                f"at M = {m}, {_first_wrong('outputs', wrong, y, expected) or 'it wrote outside its output'}"
            )
    return None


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
                if fault := _first_wrong(what, *found):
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
        if fault := _first_wrong("values", _differing_bits(got, expected), got, expected):
            return f"at M = {m}, {fault}"
    return None


def check(case: Case, device: torch.device | str, seed: int = 0, crowd: bool = False) -> str | None:
    """What is wrong with the kernel, if anything. `crowd` adds a run that fills the card."""
    device = torch.device(device)
    if case.spec:
        return _check_gemm(case.spec, device, seed, crowd)
    return (_check_quantizer if case.problem.activations.quantized else _check_gather)(
        case.problem, device, seed, crowd
    )


def emulating(arch: str, seed: int) -> AbstractContextManager[Any]:
    from tests.emulator import emulated  # only here: it slows Tensor.data_ptr down for good

    return emulated(arch, _FEW_SMS, seed)


@dataclass(frozen=True)
class Checker:
    """`check` with its settings, in a form that can be sent to a worker process."""

    emulate: bool
    seed: int
    crowd: bool

    def __call__(self, case: Case) -> str | None:
        if not self.emulate:
            return check(case, "cuda", self.seed, self.crowd)
        from tests.emulator import KernelFault

        try:
            with emulating(case.problem.arch, self.seed):
                return check(case, "cpu", self.seed)
        except KernelFault as fault:  # unlike a GPU's, this leaves the worker usable
            return str(fault)


def local_gpu() -> Gpu | None:
    return gpu_for(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None
