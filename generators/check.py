"""Runs a case and compares it with the PyTorch reference."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from generators.case import Case
from generators.data import Dice
from generators.faults import beyond_rounding, differing_bits, first_wrong
from generators.helpers import CHECKS
from generators.shapes import token_counts
from generators.trial import Trial
from kgen.jit.driver import Gpu
from kgen.kernels.mainloops import Spec
from kgen.runtime.devices import gpu_for, required_gpu, standing_in

_FEW_SMS = 2  # so that a handful of tiles is enough to send a persistent block round its loop
_CROWD_VALUES = 1 << 25  # the most tokens times K that a run may take
# How far a float accumulator may stray, as a share of the outputs' RMS. Hopper truncates FP8's to 14 bits.
_SLACK = {"bf16": 2**-10, "f16": 2**-10, "i8": 2**-10, "e4m3": 2**-7}


def with_few_sms(gpu: Gpu) -> Gpu:
    return gpu.limited_to(_FEW_SMS)


def _check_gemm(spec: Spec, device: torch.device, seed: int, crowd: bool) -> str | None:
    gpu = required_gpu(device)
    runs = [(with_few_sms(gpu), m) for m in token_counts(spec)]
    if crowd:
        tokens = min(2 * gpu.sm_count * spec.tokens + 3, _CROWD_VALUES // spec.problem.k)
        runs.append((gpu, tokens))
    trial = Trial(spec, max(m for _, m in runs), Dice(seed, device), device)
    faults = (wrong_at(trial, share, m, turn) for turn, (share, m) in enumerate(runs))
    return next(filter(None, faults), None)


def wrong_at(trial: Trial, gpu: Gpu, m: int, turn: int) -> str | None:
    out, expected = trial.run(gpu, m, turn), trial.expected(m, turn)
    problem, y = trial.problem, out.matrix
    if problem.accumulator == "int" and problem.epilogue.exact:
        wrong = differing_bits(y, expected.to(y.dtype))
    else:
        stray = trial.products.square().mean().sqrt() * _SLACK[problem.operand]
        if problem.operand == "e4m3" and not problem.weights.promoted and y.is_cuda:
            stray *= max(1, problem.k / 128) ** 0.5  # it truncates all along K, and not in runs of 128
        wrong = beyond_rounding(y, expected, trial.slack(m, turn, stray))
    wrong = torch.where(expected.isnan(), ~y.isnan(), wrong)  # the poison is NaN
    if wrong.any() | ~out.margins_intact():
        return f"at M = {m}, {first_wrong('outputs', wrong, y, expected) or 'it wrote outside its output'}"
    return None


def check(case: Case, device: torch.device | str, seed: int = 0, crowd: bool = False) -> str | None:
    """What is wrong with the kernel, if anything. `crowd` adds a run that fills the card."""
    device = torch.device(device)
    if case.spec:
        return _check_gemm(case.spec, device, seed, crowd)
    return CHECKS[case.helper](case.problem, device, seed, crowd)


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
            with standing_in(case.problem.arch):
                return check(case, "cuda", self.seed, self.crowd)
        from tests.emulator import KernelFault

        try:
            with emulating(case.problem.arch, self.seed):
                return check(case, "cpu", self.seed)
        except KernelFault as fault:  # unlike a GPU's, this leaves the worker usable
            return str(fault)


def local_gpu() -> Gpu | None:
    return gpu_for(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None
