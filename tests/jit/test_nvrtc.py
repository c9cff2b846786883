from dataclasses import replace

import pytest

from generators.case import parse_case
from kgen.errors import ArgumentError, CompileError
from kgen.jit import nvrtc
from kgen.jit.program import ARCHITECTURES
from tests.sandbox import TINY, empty_cache, needs_both_compilers, python, tiny

WHICH = TINY + "import sys; print(nvrtc.compile_program(tiny, int(sys.argv[1])).version[0])"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_output_is_a_cubin_for_the_architecture(arch):
    compiled = nvrtc.compile_program(tiny(arch=arch))
    assert compiled.cubin.startswith(b"\x7fELF")
    assert f"for '{arch}'" in compiled.log
    assert (compiled.registers > 0, compiled.spill_bytes, compiled.stack_bytes) == (True, 0, 0)


@pytest.mark.parametrize(("arch", "older"), [("sm_103", "sm_100"), ("sm_121", "sm_120")])
def test_an_nvrtc_that_lacks_a_target_builds_one_that_runs_there(arch, older, monkeypatch):
    library, _ = nvrtc._loaded(None)
    monkeypatch.setattr(nvrtc, "_loaded", lambda _: (library, (12, 8)))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    assert f"for '{older}'" in nvrtc.compile_program(tiny(arch=arch)).log


CROWDED = """
extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
  float held[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < HELD; ++i) x[i] = held[HELD - 1 - i];
}"""


def test_spills_are_reported():
    compiled = nvrtc.compile_program(replace(tiny(), source="#define HELD 64" + CROWDED))
    assert compiled.registers == 32
    assert compiled.spill_bytes > compiled.stack_bytes > 0


@pytest.mark.parametrize(("usual", "frugal", "kept"), [(64, 8, 8), (16, 2, 16), (64, 96, 64)])
def test_a_sources_frugal_form_is_kept_only_if_it_spills_less(usual, frugal, kept):
    def figures(head):
        compiled = nvrtc.compile_program(replace(tiny(), source=head + CROWDED))
        return compiled.registers, compiled.spill_bytes

    both = f"#ifdef SPILLED\n#define HELD {frugal}\n#else\n#define HELD {usual}\n#endif"
    assert figures(both) == figures(f"#define HELD {kept}")


SPILLING = {
    (12, "sm_120"): "w2a16 group_size=32 n=48 k=3333 dtype=f16 out_dtype=f32 activation=silu: "
    "mma tokens=16 row_tiles=2 warps_n=2 warps_k=4 depth=1",
    (13, "sm_100"): "w6a16 group_size=None n=8 k=12549 dtype=f16 out_dtype=f32: "
    "mma tokens=8 row_tiles=1 warps_n=1 warps_k=16 depth=1",
    (12, "sm_100"): "w4afp8 n=1 k=1000 dtype=f32: norm",
}


@needs_both_compilers
@pytest.mark.parametrize(("major", "arch"), SPILLING)
def test_a_kernel_that_spills_is_tried_with_a_warier_ptxas(major, arch, monkeypatch):
    monkeypatch.setenv("KGEN_NVRTC", str(major))
    assert not nvrtc.compile_program(parse_case(SPILLING[major, arch], arch).programs()[-1]).spill_bytes


@needs_both_compilers
def test_a_warier_ptxas_is_tried_before_a_kernel_gives_up_its_one_wave(monkeypatch):
    monkeypatch.setenv("KGEN_NVRTC", "12")
    case = "w4a16 group_size=32 n=28672 k=4096: mma tokens=1 row_tiles=1 warps_n=7 warps_k=2 depth=1"
    compiled = nvrtc.compile_program(parse_case(case, "sm_90a").programs()[-1])
    assert not compiled.spill_bytes and 2 * (7 * 2 * 32) * compiled.registers <= 1 << 16


def test_a_ptxas_note_on_the_schedule_is_an_error():
    # Without launch bounds ptxas ignores setmaxnreg, and says so only in the log.
    source = 'extern "C" __global__ void k() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }'
    with pytest.raises(CompileError, match="C75"):
        nvrtc.compile_program(replace(tiny(), source=source))


def test_a_group_with_no_wgmma_left_is_an_error():
    commit = "wgmma.fence.sync.aligned; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    source = f'extern "C" __global__ void k() {{ asm volatile("{commit}"); }}'
    with pytest.raises(CompileError, match="dropped a group of wgmmas"):
        nvrtc.compile_program(replace(tiny(), source=source))


@needs_both_compilers
@pytest.mark.parametrize(
    ("driver", "forced", "major"), [(13000, None, 13), (12040, None, 12), (13000, 12, 12)]
)
def test_the_compiler_suits_the_driver_and_needs_no_toolkit(driver, forced, major, tmp_path):
    bare = {"PATH": "", "LD_LIBRARY_PATH": "", "CUDA_HOME": None, "CUDA_PATH": None, "HOME": tmp_path}
    assert python("-c", WHICH, driver, KGEN_NVRTC=forced, **bare) == f"{major}\n"
    assert list(tmp_path.iterdir()) == []  # NVRTC's own cache is off


@pytest.mark.parametrize("major", sorted(nvrtc.installed()))
def test_each_wheel_compiles_alone(major):
    only = f"from kgen.jit import nvrtc\nnvrtc._WHEEL_FOLDERS.pop({25 - major})\n"
    assert python("-c", only + WHICH, 13000, LD_LIBRARY_PATH="") == f"{major}\n"


@needs_both_compilers
def test_one_process_compiles_for_drivers_of_both_versions():
    script = (
        TINY + "print(*(nvrtc.compile_program(tiny, driver).version[0] for driver in (None, 12040, 13000)))"
    )
    assert python("-c", script) == "13 12 13\n"


@needs_both_compilers
def test_a_compiler_newer_than_the_driver_is_named_with_its_cure(monkeypatch):
    newest = nvrtc._library([13])
    monkeypatch.setattr(nvrtc, "_library", lambda majors: newest)
    with pytest.raises(CompileError, match=r"NVRTC 13\..*CUDA 12\.4 driver.*nvidia-cuda-nvrtc-cu12"):
        nvrtc.compile_program(tiny(), 12040)
    with pytest.raises(CompileError, match=r"CUDA 11\.8 driver.*update the driver"):
        nvrtc.compile_program(tiny(), 11080)
    monkeypatch.setenv("KGEN_NVRTC", "13")
    with pytest.raises(CompileError, match=r"CUDA 12\.4 driver.*NVRTC 13.*unset KGEN_NVRTC"):
        nvrtc.compile_program(tiny(), 12040)


def test_an_unknown_forced_version_is_refused(monkeypatch):
    monkeypatch.setenv("KGEN_NVRTC", "11")
    with pytest.raises(ArgumentError, match="KGEN_NVRTC must be 12 or 13; got '11'"):
        nvrtc.compile_program(tiny())
