"""The emulator reports each kind of mistake as an exception, and goes on working afterwards."""

from dataclasses import replace

import pytest
import torch

from tests.emulator import EmulatedGpu, EmulatorError, KernelFault
from tests.emulator.tiny import run, tiny_program

pytestmark = pytest.mark.usefixtures("emulator")

START = "if (i == 0) init_barrier(s.full, 1), init_barrier(s.empty, 1); cluster_arrive(), cluster_wait();"
LOAD = "if (i == 0) arrive_expecting(s.full, 16), load_bytes(s.a, in, 16, s.full);"
WGMMA = "wgmma<i8>(d, a, u64(0x40000040) << 32 | shared_address(s.a) >> 4 & 0x3FFF, false), wgmma_commit();"

FAULTS = [
    ("out[0] = in[256];", "out-of-range global read of 4 bytes"),
    ("out[-1] = 0;", "out-of-range global write"),
    ("out[0] = *other;", "out-of-range global read"),
    ("*(Chunk*)out = load_once(in + 256);", "out-of-range global read of 16 bytes"),
    ("*(Chunk*)out = *(Chunk*)(in + 2);", "misaligned access"),
    ("out[0] = ((Chunk*)(in + 1))->words[1];", "misaligned access"),
    ("shared_memory()[SHARED_BYTES] = 0;", "out-of-range shared"),
    ("a[i] = 0;", "out-of-range array index"),
    ("out[0] = 1 / in[0];", "division by zero"),
    ("prefetch_l2(in + 1, 16);", "misaligned global"),
    ("prefetch_l2(in, 1040);", "out-of-range global"),
    ("copy_async(s.a + 16 * i + 8, in);", "misaligned shared"),
    ("load_box(s.a + 64, p.map, 0, 0, s.full);", "misaligned shared"),
    ("load_box(s.a, p.map, 8, 0, s.full);", "misaligned box"),
    ("copy_async(s.a, in + 256);", "out-of-range global"),
    (
        "copy_async(s.a + 16 * i, in), commit_copies(), wait_for_copies<1>(); out[i] = s.a[16 * i];",
        "race: read",
    ),
    (f"{LOAD} sync_block(); out[i] = s.a[0];", "race: read"),
    (f"{WGMMA} s.a[0] = 0;", "race: write"),
    (f"{WGMMA} sync_block(); {LOAD} wgmma_wait<0>();", "race: write"),
    (f"{WGMMA} wgmma_wait<1>(); ++a[0]; wgmma_wait<0>();", "A registers .* overwritten"),
    (WGMMA, "exits with a wgmma in flight"),
    ("if (i == 0) store_box(p.map, 0, 0, s.a), commit_stores(), s.a[0] = 0;", "race: write"),
    ("if (i == 0) store_box(p.map, 0, 0, s.a), commit_stores();", "exits while its store_box"),
    (LOAD, "exits while a copy or a peer"),
    ("if (i == 0) arrive_in(blockIdx.x ^ 1, s.empty);", "exits while a copy or a peer|has exited"),
    ("if (blockIdx.x) return; cluster_arrive(), cluster_wait(); load_from(1, s.a);", "has exited"),
    ("if (i == 0) arrive(s.empty), arrive(s.empty);", "whose last phase no thread has awaited"),
    ("arrive(*(Barrier*)s.b);", "not initialized"),
    ("if (lane) sync_warp(); else sync_block();", "other lanes of its warp wait"),
    ("if (lane) mma<i8>(d, a, 0, 0);", "needs all 32 lanes"),
    ("cluster_wait();", "without cluster_arrive"),
    (
        "if (i == 0) arrive_expecting(s.full, 48); if (warp) sync_threads(2, 128); else wait(s.full, 0);",
        r"(?s)deadlock.*warp 0: 32 lanes wait at the mbarrier .* 48 bytes"
        r".*warp 3: 32 lanes wait at sync_threads",
    ),
]
CASES = "\n".join(f"if (mode == {mode}) {{ {code} }}" for mode, (code, _) in enumerate(FAULTS, 1))
FAULTY = tiny_program(f"if (mode == -1) out[0] = 0;\n{START}\nint d[4]; u32 a[4] = {{}};\n{CASES}", cluster=2)


def run_faulty(mode, seed=0):
    # Tensors inside larger buffers, so that no other tensor can happen to lie just past them.
    x, out = (torch.frombuffer(bytearray(4096), dtype=torch.int32, offset=1024, count=256) for _ in range(2))
    return run(FAULTY, out, x, mode=mode, boxes=(x.view(torch.uint8).view(8, 128), 8, 128), seed=seed)


@pytest.mark.parametrize("mode", range(1, len(FAULTS) + 1))
def test_a_fault_is_named(mode):
    for seed in range(3):
        with pytest.raises(KernelFault, match=FAULTS[mode - 1][1]):
            run_faulty(mode, seed)
    assert not run_faulty(0).any()


def test_a_fault_quotes_its_line():
    with pytest.raises(
        KernelFault, match=r"tiny: block \(., 0\) thread .*\n +line \d+: .*out\[0\] = in\[256\]"
    ):
        run_faulty(1)


@pytest.mark.parametrize(("mode", "complaint"), [(-1, "write before"), (-2, "ends without having called")])
def test_dependent_launch_must_wait(mode, complaint):
    with pytest.raises(KernelFault, match=f"{complaint} wait_for_inputs"):
        run_faulty(mode)


def test_a_dropped_barrier_reads_garbage():
    program = tiny_program("((int*)s.a)[i] = 0; if (mode) sync_block(); out[i] = ((int*)s.a)[i ^ 32];")
    for seed in range(5):
        assert not run(program, torch.ones(128, dtype=torch.int32), mode=1, seed=seed).any()
        assert run(program, torch.ones(128, dtype=torch.int32), mode=0, seed=seed).count_nonzero() == 64


def test_a_freed_tensor_is_out_of_range():
    buffer = bytearray(64)
    pointer = torch.tensor([torch.frombuffer(buffer, dtype=torch.int32).data_ptr()])
    with pytest.raises(KernelFault, match="out-of-range global read"):
        run(tiny_program("out[0] = **(int**)in;"), torch.zeros(1), pointer)


def test_an_unknown_wrapper_is_named():
    with pytest.raises(EmulatorError, match="uses ptx::teleport, which .*ptx.h does not emulate"):
        run(tiny_program("ptx::teleport();"), torch.zeros(1))


@pytest.mark.parametrize(
    ("change", "grid", "complaint"),
    [
        ({"shared_bytes": 228 << 10}, (2, 1), "no room"),
        ({"arch": "sm_80"}, (2, 1), "is for sm_80"),
        ({"cluster": 4}, (4, 1), "does not declare"),
        ({}, (3, 1), "no grid"),
        ({}, (0, 1), "no grid"),
        ({}, (2, 65536), "no grid"),
        ({}, (2, 1), r"sizeof\(Params\) is 192, but 8"),
    ],
)
def test_a_launch_that_the_driver_would_refuse(change, grid, complaint):
    with pytest.raises(EmulatorError, match=complaint):
        EmulatedGpu("sm_90a", 1, 0).load(replace(FAULTY, **change))(*grid, bytes(8))


@pytest.mark.parametrize(
    "change",
    [{"address": 8}, {"rows": 0}, {"pitch": 136}, {"pitch": 64}, {"box_rows": 257}, {"box_bytes": 256}],
)
def test_a_tensor_map_that_the_driver_would_refuse(change):
    legal = {"address": 16, "rows": 1, "row_bytes": 100, "pitch": 112, "box_rows": 256, "box_bytes": 128}
    gpu = EmulatedGpu("sm_90a", 1, 0)
    assert len(gpu.tensor_map(**legal)) == 128
    with pytest.raises(EmulatorError, match="tensor map"):
        gpu.tensor_map(**{**legal, **change})
