"""One kernel of a sweep, and the line of text that names it."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from kgen.common.sizes import FLOAT_BYTES
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.format import changed_options
from kgen.jit.program import Program
from kgen.kernels.combine import CombineSpec
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import LAYOUT_FIELDS, Problem
from kgen.kernels.prologues import NormSpec, SortSpec, gatherer_of, prologues_of
from kgen.kernels.render import render
from kgen.kernels.steps import Input, norm_for, steps

QUANTIZER, GATHER, NORM, ROUTER = HELPERS = "quantizer", "gather", "norm", "router"

_PROBLEM_FIELDS = (
    "n",
    "k",
    "dtype",
    "out_dtype",
    *LAYOUT_FIELDS,
    "experts",
    "routing",
    "activation",
    "batch_invariant",
)


def helper_kernels(problem: Problem, helper: str) -> list[Any]:
    """None, if the problem has no such helper."""
    arch, quantizer = problem.arch, prologues_of(problem)[:1]
    kernels: dict[str, list[Any]] = {
        QUANTIZER: quantizer,
        GATHER: [gatherer_of(problem)],
        NORM: [*quantizer, NormSpec(arch, problem.k, problem.dtype), norm_for(problem)],
    }
    if problem.experts:
        sort = SortSpec(arch, problem.k * FLOAT_BYTES[problem.dtype], problem.experts)
        kernels[ROUTER] = [CombineSpec(arch, problem.k, problem.dtype), sort]
    return list(filter(None, kernels.get(helper, ())))


@dataclass(frozen=True)
class Case:
    problem: Problem
    spec: Spec | None  # the GEMM,
    helper: str = ""  # or else which of the kernels round it

    @property
    def mainloop(self) -> str:
        return self.spec.mainloop if self.spec else self.helper

    def programs(self) -> list[Program]:
        """What a check launches. The kernel under test comes last."""
        if not self.spec:
            return list(map(render, helper_kernels(self.problem, self.helper)))
        floats = self.spec.takes_floats or not self.problem.activations.quantized
        return list(map(render, steps(self.spec, Input(floats))))

    def __str__(self) -> str:
        problem = self.problem
        changed = {
            name: value for name, value in problem.stored_fields.items() if name != "arch" and value != "bf16"
        }
        words = (
            f"{name}={value}".replace(" ", "")
            for name, value in (changed_options(problem.format) | changed).items()
        )
        return (
            f"{problem.format.scheme} {' '.join(words)}: {self.spec.tiling if self.spec else self.mainloop}"
        )


def _literal(text: str) -> Any:
    return text if text.isidentifier() and text not in ("True", "False", "None") else ast.literal_eval(text)


def parse_case(text: str, arch: str) -> Case:
    """Reads what `str(case)` wrote. Any legal kernel will do, whether or not a sweep holds it."""
    try:
        described, tiling = (part.strip() for part in text.split(":"))
        scheme, *words = described.split()
        values = {name: _literal(value) for name, value in (word.split("=") for word in words)}
        shape = {name: values.pop(name) for name in _PROBLEM_FIELDS if name in values}
        problem = Problem.from_stored(Format(scheme, **values), arch=arch, **shape)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ArgumentError(f"a case must be a line as --list prints it; got {text!r}: {error}") from error
    spec = parse_tiling(problem, tiling)
    if not spec and not helper_kernels(problem, tiling):
        raise ArgumentError(f"{described} has no kernel {tiling!r} on {arch}")
    return Case(problem, spec, "" if spec else tiling)
