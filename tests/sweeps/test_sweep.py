"""A seeded sample that covers each pair of options is right, and every option compiles with no spill."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from generators import sweep
from generators.case import Case
from generators.check import Checker, emulating, with_few_sms
from generators.data import Dice
from generators.trial import Trial
from generators.workers import run_all
from kgen.common.sizes import MAX_K, MAX_M
from kgen.errors import DeviceError
from kgen.formats import Format, weight_format
from kgen.formats.registry import SCHEMES
from kgen.jit.jobs import compile_all
from kgen.jit.program import ARCHITECTURES, HOPPER
from kgen.kernels import space
from kgen.kernels.mainloops import MAINLOOPS
from kgen.kernels.problem import Problem
from kgen.runtime.devices import required_gpu

INTEGER_SCHEMES = [
    name for name in SCHEMES if weight_format(Format(name)).activations.operand("bf16") == "i8"
]

# These differ from w4a16 only in their decoders and scale rules, so each value of an option is enough.
LIKE_W4A16 = ["w1a16", "w5a16", "w6a16", "w7a16", "fp8a16", "mxfp8"]


@cache
def sample(arch, together):
    if together == 1:
        return sweep.sample(list(SCHEMES), arch, together=1)
    others = [name for name in SCHEMES if name not in LIKE_W4A16]
    return sweep.sample(others, arch, together=together) + sweep.sample(LIKE_W4A16, arch, together=1)


def sampled(arch, scheme, together=2):
    try:
        Problem(Format(scheme), 1, 1, arch)
    except DeviceError as error:
        pytest.skip(str(error))
    return [case for case in sample(arch, together) if case.problem.format.scheme == scheme]


def compile_ahead(cases, gpu):
    programs = [program for case in cases for program in case.programs()]
    compile_all(programs, driver_version=gpu.driver_version, progress=False)


def assert_all_pass(cases, emulate=True):
    outcomes = run_all(Checker(emulate, seed=0, crowd=True), cases, workers=0, timeout=0)
    faults = [
        f"{fault}\n  python -m generators --check --arch {case.problem.arch} --case '{case}'"
        for case, fault in outcomes
        if fault
    ]
    assert cases and not faults, "\n".join(faults)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_sample_matches_the_reference(device, scheme):
    gpu = required_gpu(device)
    cases = sampled(gpu.arch, scheme)
    if device == "cuda":
        compile_ahead(cases, gpu)
    else:  # on Hopper it serves a few drop-ins, and its pairs would take minutes more
        cases = [case for case in cases if case.mainloop != "multistage"]
        cases += [case for case in sampled(gpu.arch, scheme, together=1) if case.mainloop == "multistage"]
    assert_all_pass(cases, emulate=device == "cpu")


@pytest.mark.usefixtures("emulator")
def test_the_oldest_architecture_matches_the_reference():
    assert_all_pass(sample("sm_80", 1))


def test_the_sample_covers_each_pair_of_tiling_options():
    def pairs(specs):
        return {pair for spec in specs for pair in sweep.features(spec.mainloop, spec.options, 2)}

    specs = [case.spec for case in sample(HOPPER, 2) if case.spec]
    offered = [spec for scheme in SCHEMES for spec in space.specs(Problem(Format(scheme), 256, 8192, HOPPER))]
    assert not pairs(offered) - pairs(specs)
    assert {spec.mainloop for spec in specs} == set(MAINLOOPS)
    own = [spec for spec in specs if not spec.problem.weights.borrowed]
    assert {(spec.problem.format.scheme, spec.mainloop) for spec in own} == {
        (spec.problem.format.scheme, spec.mainloop) for spec in offered
    }


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kind_of_layer_has_a_kernel_for_any_m(arch):
    shapes = (16, 32), (1000, 777), (48, MAX_K)
    schemes = SCHEMES.keys() - {"w5a16", "w6a16"}  # w7a16 has the same options, and needs more of everything
    every = (problem for scheme in schemes for problem in sweep.problems(scheme, arch, shapes))
    for problem in (problem for problem in every if problem.dtype == "bf16" and problem.out_dtype == "f32"):
        for m in (1, 32 * (problem.experts or 1), MAX_M):
            assert not all(spec.takes_floats for spec in space.candidates(problem, m)), (problem, m)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_86", "sm_89", HOPPER, "sm_100", "sm_120"]
)  # the rest are alike
def test_each_option_compiles_without_spills(arch, scheme):
    """Each pair would take minutes: `python -m generators --pairs --compile` does that."""
    cases = sampled(arch, scheme, together=1)
    programs = {program: case for case in cases for program in case.programs()}
    results = compile_all(programs, progress=False)
    assert results and not [result.failure for result in results if result.failure]
    assert not {str(programs[each.program]): each.spill_bytes for each in results if each.spill_bytes}


@pytest.mark.gpu
@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("scheme", INTEGER_SCHEMES)
def test_the_gpu_gives_the_emulators_bits(scheme):
    def output(spec, device):
        m, device = spec.tokens + 1, torch.device(device)
        trial = Trial(spec, m, Dice(0, torch.device("cpu")), device)
        out = trial.run(with_few_sms(required_gpu(device)), m, turn=0)
        return out.matrix.cpu().view(torch.uint8)

    gpu = required_gpu("cuda")
    cases = [case for case in sampled(gpu.arch, scheme) if case.spec]
    compile_ahead(cases, gpu)
    assert cases
    for case in cases:
        with emulating(gpu.arch, seed=0):
            emulated = output(case.spec, "cpu")
        assert torch.equal(output(case.spec, "cuda"), emulated), str(case)


@pytest.mark.usefixtures("emulator")
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(SCHEMES)), st.integers(1, 300), st.integers(1, 1500), st.integers(0, 1 << 20))
def test_any_tiling_serves_any_shape(scheme, n, k, pick):
    problem = Problem(Format(scheme), n, k, HOPPER)
    specs = space.specs(problem)
    assert_all_pass([Case(problem, specs[pick % len(specs)])])
