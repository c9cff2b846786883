"""Devices, threads, forks and graph capture: the driver layer as a server uses it."""

import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import kgen
from kgen import prebuild
from kgen.errors import CompileError, DeviceError
from kgen.jit import cache, entry, nvrtc
from kgen.jit.driver import Card
from kgen.jit.program import arch_for
from tests.layers import assert_matches_reference, normal, random_weight
from tests.mock_driver import STRICT, mocked
from tests.sandbox import TINY, empty_cache, needs_both_compilers, python, tiny

WORD = b"argument"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


def test_each_card_loads_its_own_kernel_and_the_current_card_stays_current():
    with mocked(capabilities=[(9, 0), (8, 0)]) as mock:
        cards = Card(0, lambda: 7), Card(1, lambda: 8)
        mock.thread.contexts.append(100)
        for card in (cards[1], cards[0]) * 2:
            gpu = card.current()
            gpu.load(replace(tiny(arch=gpu.arch), shared_bytes=100 << 10))(3, 2, WORD)
            gpu.tensor_map(4096, 8, 128, 128, 8, 128)
            assert mock.thread.contexts == [100]
    seen = [(each.context, each.stream, each.dependent, each.grid) for each in mock.launches]
    assert seen == [(101, 8, False, (3, 2)), (100, 7, True, (3, 2))] * 2
    assert len(mock.functions) == 2


def test_a_thread_that_gains_a_context_by_asking_for_its_stream_does_not_speak_for_later_ones():
    def stream():
        if threading.current_thread() is threading.main_thread():
            mock.thread.contexts[:] = [100]  # as PyTorch's first use of the runtime does
        return 0

    with mocked() as mock, ThreadPoolExecutor(1) as thread:
        card = Card(0, stream)
        card.current()
        thread.submit(lambda: card.current().load(tiny())(1, 1, WORD)).result()
    assert [each.context for each in mock.launches] == [100]


@pytest.mark.parametrize(("value", "dependent"), [("", True), ("1", True), ("0", False), (" Off", False)])
def test_dependent_launch_can_be_switched_off(value, dependent, monkeypatch):
    monkeypatch.setenv("KGEN_DEPENDENT_LAUNCH", value)
    with mocked() as mock:
        Card(0, lambda: 0).current().load(tiny(arch="sm_90a"))(1, 1, WORD)
    assert [each.dependent for each in mock.launches] == [dependent]


def carveouts(scheme, m):
    """In percent, for each kernel of one call."""
    with mocked() as mock:
        kgen.linear(normal(m, 4096), kgen.quantize(normal(256, 4096), scheme))
    return [launch.function.carveout for launch in mock.launches]


def test_kernels_ask_for_a_share_of_memory_that_lets_them_overlap():
    assert carveouts("w4a16", 1) == [43]
    assert carveouts("w8a8", 512) == [None, None]
    rotation, product = carveouts("w4a4", 512)
    assert rotation > 50 and product is None


def test_an_unclear_switch_is_named(monkeypatch):
    monkeypatch.setenv("KGEN_DEPENDENT_LAUNCH", "maybe")
    with mocked(), pytest.raises(kgen.KgenError, match="KGEN_DEPENDENT_LAUNCH must be 0 or 1; got 'maybe'"):
        Card(0, lambda: 0).current().load(tiny(arch="sm_90a"))


def test_threads_without_a_context_launch_their_own_arguments_on_their_own_streams():
    own, together = threading.local(), threading.Barrier(8)

    def current_stream():
        together.wait()  # every thread is now half way through a launch
        return own.number

    def serve(number):
        own.number = number
        for _ in range(20):
            card.current().load(tiny())(number, 1, bytes([number]) * 8)
        return mock.thread.contexts

    with mocked() as mock, ThreadPoolExecutor(8) as pool:
        card = Card(0, current_stream)
        assert list(pool.map(serve, range(1, 9))) == [[]] * 8
    assert len(mock.launches) == 160
    assert all(each.grid[0] == each.stream == each.first_word[0] for each in mock.launches)


def test_loading_during_capture_leaves_the_capture_mode_as_it_was():
    with mocked() as mock:
        mock.capturing = True
        Card(0, lambda: 0).current().load(tiny())(1, 1, WORD)
    assert len(mock.launches) == 1
    assert mock.thread.capture_mode == STRICT


def test_driver_failures_name_the_kernel_and_restore_the_thread():
    with mocked() as mock:
        gpu = Card(0, lambda: 0).current()
        with pytest.raises(DeviceError, match="INVALID_VALUE while launching times_2"):
            gpu.load(tiny())(1, 65536, WORD)
        with pytest.raises(DeviceError, match="NOT_FOUND while loading absent"):
            gpu.load(replace(tiny(), name="absent"))
        with pytest.raises(DeviceError, match="opening GPU 1"):
            Card(1, lambda: 0)
    assert (mock.thread.contexts, mock.thread.capture_mode) == ([], STRICT)


@pytest.mark.parametrize(
    ("capability", "arch"),
    [((8, 7), "sm_87"), ((10, 3), "sm_103"), ((12, 1), "sm_121"), ((8, 8), "sm_86"), ((12, 2), "sm_121")],
)
def test_a_card_gets_the_nearest_target_that_runs_on_it(capability, arch):
    with mocked(capabilities=[capability]):
        assert Card(0, lambda: 0).arch == arch


@pytest.mark.parametrize(
    ("capability", "reason"),
    [((7, 5), "cp.async"), ((10, 1), "Tegra"), ((11, 0), "later kgen"), ((13, 0), "later kgen")],
)
def test_a_card_that_no_target_runs_on_is_told_why(capability, reason):
    with pytest.raises(
        DeviceError, match=rf"compute capability {capability[0]}\.{capability[1]}: .*{reason}"
    ):
        arch_for(*capability)


def test_standing_in_for_an_older_card_takes_its_shared_memory_and_no_pdl():
    with mocked() as mock:
        gpu = Card(0, lambda: 0, "sm_89").current()
        gpu.load(tiny(arch=gpu.arch))(1, 1, WORD)
    (launch,) = mock.launches
    assert (gpu.arch, launch.dependent, launch.function.carveout) == ("sm_89", False, 43)
    assert launch.function.cubin == cache.cubin(tiny(), gpu.driver_version)


@needs_both_compilers
def test_a_12_driver_is_never_handed_a_cubin_from_nvrtc_13():
    newest = cache.cubin(tiny())
    with mocked(version=12060) as mock:
        Card(0, lambda: 0).current().load(tiny())
    older = cache.find(entry.key_of(tiny()), [12], cache.folders())
    assert [function.cubin for function in mock.functions] == [older.cubin] != [newest]


@pytest.mark.parametrize(("scheme", "m"), [("w4a16", 1), ("w8a8", 64), ("w4a4", 300)])
def test_a_warm_call_renders_hashes_and_opens_nothing(scheme, m):
    w, x, called = random_weight(scheme, 256, 256, "cpu"), normal(m, 256), set()

    def note(frame, event, function):
        called.add(frame.f_globals["__name__"] if event == "call" else getattr(function, "__module__", None))

    with mocked() as mock:
        kgen.linear(x, w)
        first = len(mock.launches)
        sys.setprofile(note)
        try:
            kgen.linear(x, w)
        finally:
            sys.setprofile(None)
    assert len(mock.launches) == 2 * first
    cold = (
        "kgen.kernels.render",
        "kgen.kernels.manifest",
        "kgen.jit.cache",
        "kgen.select.dispatch",
        "kgen.runtime.usage",
    )
    assert "kgen.jit.driver" in called
    assert called.isdisjoint(
        {*cold, "jinja2.environment", "_hashlib", "io", "_io", "posix", "os", "torch.cuda"}
    )


@pytest.mark.parametrize(
    "call", [kgen.linear, lambda x, w: kgen.get_kernel("w4a4", 300, 264, 384, device="cpu")(x, w)]
)
def test_a_first_call_compiles_its_kernels_side_by_side_and_once(call, monkeypatch):
    together, compiled, compile_program = threading.Barrier(2, timeout=60), [], nvrtc.compile_program

    def meet(program, driver_version):
        together.wait()
        compiled.append(program.name)
        return compile_program(program, driver_version)

    monkeypatch.setattr(nvrtc, "compile_program", meet)
    with mocked() as mock:
        call(normal(300, 384), random_weight("w4a4", 264, 384, "cpu"))
    assert sorted(compiled) == sorted(launch.function.name for launch in mock.launches)


def test_compiling_ahead_leaves_failures_to_the_load(folder, monkeypatch):
    broken = replace(tiny(3), source="not CUDA")
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    cache.compile_ahead([tiny(), broken])
    assert not folder.exists()
    monkeypatch.delenv("KGEN_NO_COMPILE")
    cache.compile_ahead([tiny(), broken])
    assert len(os.listdir(folder)) == 1
    with pytest.raises(CompileError, match="could not compile times_3"):
        cache.cubin(broken)


def test_compiling_ahead_reads_no_entry(monkeypatch):
    programs, read = [tiny(), tiny(3)], []
    for program in programs:
        cache.cubin(program)
    monkeypatch.setattr(cache.entry, "read", read.append)
    cache.compile_ahead(programs)
    assert read == []


def test_importing_loads_neither_torch_nor_cuda_and_compiling_needs_no_torch():
    script = (
        "import sys, kgen, kgen.prebuild\n"
        "print('torch' in sys.modules, 'cuda.bindings' in sys.modules)\n"
        "kgen.get_kernel('w8a8', 1, 64, 128, arch='sm_80')\n"
        "print('torch' in sys.modules)\n"
    )
    assert python("-c", script).split() == ["False"] * 3


def test_a_forked_child_compiles_after_its_parent_has():
    script = TINY + (
        "import os\n"
        "cache.cubin(tiny)\n"
        "if os.fork() == 0:\n"
        f"    os._exit(0 if cache.cubin({tiny(3)!r}) != cache.cubin(tiny) else 1)\n"
        "print(os.wait()[1])\n"
    )
    assert python("-c", script) == "0\n"


def test_a_child_forked_during_a_compile_does_not_keep_others_waiting(folder):
    script = TINY + (
        "import os\n"
        "from kgen.jit import entry\n"
        "cache._PATIENCE_SECONDS = 3600\n"
        "with cache.turn_to_compile(cache.writable_folder(), entry.key_of(tiny)):\n"
        "    ended, running = os.pipe()\n"
        "    if os.fork() == 0:\n"
        "        os.close(running), os.read(ended, 1), os._exit(0)\n"
        "print(cache.cubin(tiny)[1:4].decode())\n"
    )
    assert python("-c", script) == "ELF\n"
    assert len(os.listdir(folder)) == 1


@pytest.mark.gpu
def test_a_child_forked_after_import_and_compiling_can_use_the_gpu():
    script = (
        "import os, torch, kgen\n"
        "kgen.linear, kgen.get_kernel('w8a8', 1, 64, 128, arch='sm_90a')\n"
        "if os.fork() == 0:\n"
        "    ones = torch.ones(64, 128, device='cuda', dtype=torch.bfloat16)\n"
        "    print(kgen.linear(ones, kgen.quantize(ones, 'w8a8')).mean().item(), flush=True)\n"
        "    os._exit(0)\n"
        "os.wait()\n"
    )
    assert python("-c", script) == "128.0\n"


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "on_disk"), [(104, False), (120, True)])  # sizes that no other test loads
@pytest.mark.parametrize("m", [2, 200])
def test_a_first_call_can_be_inside_graph_capture(n, on_disk, m, monkeypatch):
    k = 1152 + 16 * n
    w, x, graph = random_weight("w4a4", n, k, "cuda"), normal(m, k, device="cuda"), torch.cuda.CUDAGraph()
    if on_disk:
        assert prebuild.main(["--scheme", "w4a4", "--shape", f"{n}x{k}", "--max-m", str(m)]) == 0
        monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    with torch.cuda.graph(graph):
        kernel = kgen.get_kernel("w4a4", m, n, k)
        y = kernel(x, w)
        del kernel
        gc.collect()
    x.copy_(normal(m, k, device="cuda", seed=1))
    graph.replay()
    assert_matches_reference(y, x, w)


def test_many_threads_make_their_first_calls_at_once(device):
    w = random_weight("w8a8", 56, 384, device)
    inputs = [normal(m, 384, device=device, seed=seed) for seed, m in enumerate((1, 70) * 4)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(kgen.linear, inputs, [w] * 8))
    for x, y in zip(inputs, outputs):
        assert_matches_reference(y, x, w)
