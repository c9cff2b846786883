"""The kernels that only the drop-ins need, through the real compiler."""

import pytest

from kgen.jit import nvrtc
from kgen.jit.program import capability
from kgen.kernels import compat as _specs
from kgen.kernels import manifest
from kgen.kernels.render import render


def helpers(arch):
    both = (False, True)
    yield from (_specs.TransposeScalesSpec(arch, packed, staged) for packed in both for staged in both)
    yield from (_specs.RepackGptqSpec(arch, bits) for bits in (2, 3, 4, 8))
    yield from (_specs.PackGroupedScalesSpec(arch), _specs.SplitFloatsSpec(arch), _specs.AddTermsSpec(arch))
    if capability(arch) >= 89:
        yield _specs.CastTilesSpec(arch, 7168, "bf16", ue8m0=True, by_column=True)
        yield _specs.CastTilesSpec(arch, 131, "f32", ue8m0=False, by_column=False)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_they_compile_with_everything_in_registers(arch):
    for spec in helpers(arch):
        compiled = nvrtc.compile_program(render(spec))
        assert compiled.cubin and (compiled.spill_bytes, compiled.stack_bytes) == (0, 0), spec.name


def test_a_recorded_run_can_prebuild_them(tmp_path):
    specs = list(helpers("sm_90a"))
    (tmp_path / "used").write_text("\n".join(map(manifest.line_of, specs)))
    assert manifest.read(tmp_path / "used") == specs
