"""Weight formats, activation formats and epilogues combine. What cannot be computed cannot be built."""

from dataclasses import dataclass, replace

import pytest
import torch

import kgen
from generators.case import Case
from generators.check import check
from kgen.formats import E4m3Activations, GroupedFormat, Int8Activations, WeightFormat, weight_format
from kgen.formats.registry import SCHEMES
from kgen.formats.weights.signed import SignedFormat
from kgen.formats.weights.unsigned import UnsignedFormat
from kgen.jit.program import HOPPER
from kgen.kernels import space
from kgen.kernels.epilogues import Epilogue
from kgen.kernels.problem import Problem
from kgen.runtime.devices import required_gpu
from tests.layers import integers


@pytest.fixture
def scheme():
    """Registers a format for one test."""

    def make(*bases, **attributes):
        return kgen.Format(kgen.register_format(type("Trial", bases, {"name": "trial", **attributes})).name)

    yield make
    SCHEMES.pop("trial", None)


def one_of_each(problem, key=lambda spec: spec.mainloop):
    return {key(spec): spec for m in (2, 40) for spec in reversed(space.candidates(problem, m))}


def faults(specs, device):
    return [fault for spec in specs.values() if (fault := check(Case(spec.problem, spec), device))]


def test_group_scales_meet_int8_tokens(scheme, device):
    format = scheme(GroupedFormat, SignedFormat, bits=4, options={"group_size": (64,)})
    problem = Problem(format, 40, 700, required_gpu(device).arch)
    assert (problem.mma_result, problem.accumulator) == ("int", "float")
    specs = one_of_each(problem, lambda spec: (spec.mainloop, spec.takes_floats))
    hopper = {("wgmma_rs", False)} if problem.arch == HOPPER else set()
    assert specs.keys() == {("mma", False), ("mma", True), *hopper} and not faults(specs, device)


def test_row_scaled_weights_meet_float_tokens(scheme, device, tmp_path):
    (path := tmp_path / "widen.cuh").write_text("""
        struct Decoder {
          DEVICE explicit Decoder(const Weights&) {}
          static DEVICE float total(Accumulator acc) { return acc; }
          DEVICE u32 operator()(const u32 (&words)[SEGMENTS], int field, Group) const {
            const u32 pair = words[field / 2] >> field % 2 * 8;
            return ptx::pack<Operand>(float(i8(pair)), float(i8(pair >> 16)));
          }
        };""")
    problem = Problem(
        scheme(WeightFormat, bits=8, code_dtype="int8", decoder=path), 40, 700, required_gpu(device).arch
    )
    assert not faults(one_of_each(problem), device)


def test_five_bits_are_right(scheme, device):
    assert not faults(
        one_of_each(Problem(scheme(UnsignedFormat, bits=5), 40, 700, required_gpu(device).arch)), device
    )


@pytest.mark.parametrize(
    ("base", "attributes", "cause"),
    [
        (UnsignedFormat, {"bits": 6, "activations": Int8Activations()}, "must make whole fields"),
        (UnsignedFormat, {"bits": 5, "block_k": 128}, "whole segments"),
        (UnsignedFormat, {"bits": 4, "activations": Int8Activations()}, "must fill 16-bit lanes"),
        (UnsignedFormat, {"bits": 4, "group_size": 16}, "whole fields"),
        (UnsignedFormat, {"bits": 4, "group_bits": 64}, "as the format packs it"),
        (SignedFormat, {"bits": 3}, "must fill the bytes"),
        (SignedFormat, {"bits": 4, "activations": E4m3Activations("block")}, "must change where"),
        (SignedFormat, {"bits": 4, "decoder": "/no/such/file.cuh"}, "could not render"),
    ],
)
def test_what_the_templates_cannot_compute_does_not_compile(base, attributes, cause, scheme):
    with pytest.raises(kgen.KgenError, match=cause):
        kgen.get_kernel(scheme(base, **attributes), 1, 64, 1024, arch=HOPPER)


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_the_usual_packer_arranges_any_width_in_bytes_too(scheme, bits):
    weights = weight_format(scheme(WeightFormat, bits=bits, decoder="", activations=Int8Activations()))
    codes = integers(0, 1 << bits, 4, weights.block_k)
    assert torch.equal(weights.unpack_codes(weights.pack_codes(codes)), codes)


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("name", ["w8a8", "w4a8"])
def test_every_store_path_applies_the_epilogue(name, device, tmp_path):
    @dataclass(frozen=True)
    class Relu(Epilogue):
        template, label = tmp_path / "relu.cuh", "relu"

        def reference(self, biased):
            return biased.clamp_min(0)

    Relu.template.write_text("DEVICE float epilogue(const float (&y)[1]) { return y[0] > 0 ? y[0] : 0; }")
    problem = Problem(kgen.Format(name), 72, 1024, required_gpu(device).arch, epilogue=Relu())
    specs = {}
    for each in (problem, replace(problem, out_dtype="f32")):
        specs |= one_of_each(each, lambda spec: (spec.mainloop, spec.split > 1, spec.staging > 0))
    assert len(specs) == (4 if problem.arch == HOPPER else 1) and not faults(specs, device)
