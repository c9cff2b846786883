"""kgen.warmup, on a mock driver that loads real cubins, and with a pretend bench for the tuner."""

import logging
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn import ModuleList, Sequential

import kgen
from kgen.__main__ import main as command
from kgen.errors import CompileError
from kgen.jit import cache, driver, jobs
from kgen.kernels import manifest
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.models.experts import Experts
from kgen.models.float32 import Float32Linear
from kgen.models.fusion import JoinedLinear, join_siblings
from kgen.models.normed import NormedLinear
from kgen.parallel import ColumnParallelLinear, RowParallelLinear
from kgen.runtime import call
from kgen.runtime.devices import CARDS
from kgen.select import dispatch, tables
from kgen.tuning import search, warmup
from kgen.tuning.layers import uses_of
from tests.emulator import emulated
from tests.layers import random_layer, relative_error
from tests.mock_driver import mocked
from tests.sandbox import empty_cache, snapshot, tiny

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
N, K = 32, 256
LAYER = Problem(kgen.Format("w4a16"), N, K, "sm_80")


def weight(scheme="w4a16", *shape):
    return kgen.quantize(torch.randn(shape or (N, K)), scheme)


def layer(scheme="w4a16", bias=None):
    return kgen.Linear(weight(scheme), bias and torch.zeros(N, dtype=bias))


def holding(**attributes):
    module = torch.nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def types_of(model):
    return {(use.problem.dtype, use.problem.out_dtype) for use in uses_of(model)}


def forbid(*args, **kwargs):
    raise AssertionError("this must not be called")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("KGEN_TABLES", raising=False)
    monkeypatch.setattr(tables, "_adopted", [])
    dispatch._dispatch_table.cache_clear()
    yield empty_cache(tmp_path, monkeypatch)
    call.forget_choices()


@pytest.fixture
def mock():
    with mocked(capabilities=[(8, 0)]) as mock:
        yield mock


@pytest.fixture
def built(monkeypatch):
    """The programs that would have been compiled."""
    programs = []

    def compile_all(given, **options):
        programs.extend(given := list(given))
        return list(map(jobs.Result, given))

    monkeypatch.setattr(jobs, "compile_all", compile_all)
    return programs


@pytest.fixture
def asked(mock, monkeypatch):
    """The programs that calls have loaded."""
    programs = []

    def cubin(program, driver_version):
        programs.append(program)
        return program.name.encode() + b"\0"

    monkeypatch.setattr(cache, "cubin", cubin)
    monkeypatch.setattr(cache, "compile_ahead", lambda *_: None)
    return programs


def test_a_warm_model_neither_compiles_nor_ranks(mock, folder, monkeypatch, capsys):
    model = layer()
    assert kgen.warmup(model, max_m=8) is None
    assert "compiling" in capsys.readouterr().err
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    monkeypatch.setattr(dispatch, "ranked", forbid)
    dispatch._dispatch_table.cache_clear()  # as in a later process
    for m in range(1, 9):
        model(torch.zeros(m, K, dtype=BF16))
    assert len(mock.launches) == 8

    # As a read-only cache, it serves a process that can write nowhere.
    (blocked := folder.with_name("a file")).touch()
    monkeypatch.setenv("KGEN_READONLY_CACHES", str(folder))
    monkeypatch.setenv("KGEN_CACHE_DIR", str(blocked / "cache"))
    monkeypatch.setattr(subprocess, "Popen", forbid)
    before = snapshot(folder)
    for no_compile in "01":
        monkeypatch.setenv("KGEN_NO_COMPILE", no_compile)
        kgen.warmup(model, max_m=8)
    assert snapshot(folder) == before and not cache._unsaved


def padded():
    codes = random_layer(kgen.Format("w4a16", group_size=32), N, K)
    g_idx = torch.randperm(K, generator=torch.Generator().manual_seed(0)) // 32
    w = kgen.Weight.from_codes(codes.format, codes.codes, codes.scales, codes.tensors["zeros"], g_idx=g_idx)
    return kgen.Linear(w.shard(1, 0, 128))


def static():
    codes = random_layer(kgen.Format("w8a8"), N, K)
    return kgen.Linear(kgen.Weight.from_codes("w8a8", codes.codes, codes.scales, input_scale=0.1))


LAYERS = {
    "w4a4": partial(layer, "w4a4"),
    "padded": padded,
    "static": static,
    "normed": lambda: NormedLinear(weight("w2a8"), None, torch.ones(K, dtype=BF16), 1e-5),
    "float32": lambda: Float32Linear(weight(), None, BF16),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_all_that_a_layer_loads_was_built(asked, built, kind):
    model = LAYERS[kind]()
    kgen.warmup(model, max_m=20)
    for m in (1, 2, 8, 9, 17, 20):
        model(torch.zeros(m, model.in_features, dtype=BF16))
    assert asked and set(asked) <= set(built) and len(set(built)) == len(built)
    assert kind != "padded" or uses_of(model)[0].problem.k > model.in_features


def test_every_m_is_the_default(asked, built):
    kgen.warmup(model := layer())
    for m in (1, 100, 5000):
        model(torch.zeros(m, K, dtype=BF16))
    assert asked and set(asked) <= set(built)


def test_experts_are_built_for_more_rows_than_tokens(asked, built):
    model = Experts(weight("w4a16", 2, 256, 128), weight("w4a16", 2, 128, 128), torch.nn.SiLU())
    kgen.warmup(model, max_m=8)
    model(torch.zeros(8, 128, dtype=BF16), torch.tensor([[0, 1]] * 8), torch.ones(8, 2))
    assert asked and set(asked) <= set(built)


def test_joined_siblings_are_one_problem_and_are_not_copied(mock, monkeypatch):
    join_siblings(model := holding(gate_proj=layer(bias=F16), up_proj=layer(bias=F16)))
    monkeypatch.setattr(JoinedLinear, "weight", property(forbid))
    assert [(use.problem.n, use.problem.dtype) for use in uses_of(model)] == [(2 * N, "f16")]


def test_a_row_parallel_layer_gives_float32(mock, monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(dist, name, lambda *_, value=value: value)
    model = Sequential(ColumnParallelLinear(weight()), RowParallelLinear(weight()))
    found = [(use.problem.shape_text, use.problem.out_dtype) for use in uses_of(model)]
    assert found == [("16x256", "bf16"), ("32x128", "f32")]


def test_bare_weights_are_found(mock):
    model = Sequential(holding(w=weight(), more=[weight("w8a8")], named={"a": weight("nf4")}))
    assert [use.problem.format.scheme for use in uses_of(model)] == ["w4a16", "w8a8", "nf4"]


@pytest.mark.parametrize(
    ("scheme", "sizes", "expected"),
    [
        ("w4a16", {}, {"bf16"}),
        ("w4a16", {F16: 8}, {"f16"}),
        ("w4a16", {F32: 8}, {"bf16"}),
        ("w4a16", {F32: 8, F16: 2}, {"f16"}),
        ("w8a8", {F32: 8}, {"f32"}),
        ("w8a8", {F32: 2, F16: 8}, {"f16"}),
        ("w8a8", {BF16: 2, F16: 8}, {"bf16", "f16"}),
    ],
)
def test_the_float_type_is_that_of_the_parameters(mock, scheme, sizes, expected):
    norms = [torch.nn.LayerNorm(size, dtype=dtype) for dtype, size in sizes.items()]
    assert types_of(Sequential(layer(scheme), *norms)) == {(each, each) for each in expected}


def test_autocast_decides_for_the_layers_that_follow_it(mock):
    models = layer("w8a8", F32), holding(w=weight("w8a8"), norm=torch.nn.LayerNorm(8))
    with torch.autocast("cpu", F16):
        assert list(map(types_of, models)) == [{("f16", "f16")}, {("f16", "f16"), ("f32", "f32")}]


def test_each_gpu_gets_its_own_kernels_and_the_cpu_none(built, monkeypatch):
    model = ModuleList(layer() for _ in range(3))
    with mocked(capabilities=[(8, 0), (8, 9)]):
        monkeypatch.setitem(CARDS, torch.device("cpu", 1), driver.Card(1, lambda: 0))
        model[1].weight._device, model[2].weight._device = torch.device("cpu", 1), torch.device("meta")
        kgen.warmup(model, max_m=1)
    assert {program.arch for program in built} == {"sm_80", "sm_89"}


def test_the_emulator_counts_as_a_gpu(built):
    with emulated("sm_86"):
        kgen.warmup(layer(), max_m=1)
    assert {program.arch for program in built} == {"sm_86"}


def test_a_miss_is_the_usual_error_and_every_layer_is_recorded(mock, folder, tmp_path, monkeypatch):
    model = ModuleList([layer(), padded()])
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    monkeypatch.setenv("KGEN_RECORD", str(tmp_path / "used.jsonl"))
    with pytest.raises(kgen.CacheMissError, match="kgen.prebuild --scheme w4a16 --shape 32x256"):
        kgen.warmup(model, max_m=1)
    first, wider, gather = manifest.read(tmp_path / "used.jsonl")
    assert first == LAYER and wider.k > gather.k == 128 and not folder.exists()


def test_a_failed_compile_is_an_error(mock, monkeypatch):
    monkeypatch.setattr(warmup, "programs_of", lambda *_: [tiny("oops")])
    with pytest.raises(CompileError, match="times_oops"):
        kgen.warmup(layer())


def test_with_no_writable_folder_kernels_stay_in_memory(mock, folder, monkeypatch):
    folder.touch()
    monkeypatch.setattr(warmup, "programs_of", lambda *_: [tiny()])
    kgen.warmup(layer())
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    assert b"times_2" in cache.cubin(tiny(), 13000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (weight, "model must be a torch.nn.Module; got Weight"),
        (partial(torch.nn.Linear, 2, 2), "model must hold a kgen layer .* got a Linear with none"),
        (layer, "model must have its kgen layers on a GPU; got them on cpu"),
    ],
)
def test_a_model_with_nothing_to_warm_is_refused(make, message):
    with pytest.raises(kgen.KgenError, match=message):
        kgen.warmup(make())


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_m", each) for each in (0, 1.5, True, 1 << 30)]
    + [("tune", each) for each in (-1, True, "3", None, float("nan"), float("inf"))],
)
def test_a_bad_argument_is_refused_before_any_work(name, value, monkeypatch):
    monkeypatch.setattr(warmup, "uses_of", forbid)
    with pytest.raises(kgen.KgenError, match=f"{name} must be .*; got {value!r}"):
        kgen.warmup(layer(), **{name: value})


def test_tuning_is_refused_where_compiling_is(mock, monkeypatch):
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    with pytest.raises(kgen.KgenError, match="tune must be 0 under KGEN_NO_COMPILE=1"):
        kgen.warmup(layer(), tune=1)


@pytest.fixture
def timed(mock, built, monkeypatch):
    """What the tuner has measured. Each takes a second, and is faster than all before it."""
    specs = []

    def microseconds(spec):
        torch.rand(1)
        specs.append(spec)
        return 1000 - len(specs)

    def bench(problem):
        return SimpleNamespace(problem=problem, prepare=lambda m, floats: None, microseconds=microseconds)

    monkeypatch.setattr(search, "Bench", bench)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: len(specs)))
    monkeypatch.setattr(search, "required_gpu", lambda device: SimpleNamespace(driver_version=None))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Some GPU/80GB")
    return specs


def last_kernel(mock, model):
    model(torch.zeros(1, K, dtype=BF16))
    return mock.launches[-1].function.name


def test_each_tuning_carries_on_and_reaches_weights_that_have_run(mock, asked, built, timed, folder):
    model, other = layer(), layer()
    seen = [last_kernel(mock, model), last_kernel(mock, other)]
    assert kgen.get_kernel("w4a16", 1, N, K, device="cpu").spec.name in seen
    for _ in range(2):
        assert kgen.warmup(model, max_m=1, tune=3) == folder / "tuned-some-gpu-80gb.json"
        assert last_kernel(mock, model) == last_kernel(mock, other) == timed[-1].name not in seen
        assert kgen.get_kernel("w4a16", 1, N, K, device="cpu").spec == timed[-1]
        assert render(timed[-1]) in built[-2:]  # the GEMM and its gather
        seen.append(timed[-1].name)
    assert len(set(timed)) == 6


def test_tables_in_the_environment_come_first(mock, asked, timed, tmp_path, monkeypatch):
    own = dispatch.ranked(LAYER, 1, False)[-1]
    tables.write(tmp_path / "own.json", {tables.key_of(LAYER, False): {1: own.tiling}}, "a card")
    monkeypatch.setenv("KGEN_TABLES", str(tmp_path / "own.json"))
    path = kgen.warmup(model := layer(), max_m=1, tune=3)
    assert tables.read(path)[tables.key_of(LAYER, False)][1] != own.tiling
    assert last_kernel(mock, model) == own.name


def test_distinct_problems_are_tuned_in_16_bits_up_to_max_m(timed):
    path = kgen.warmup(ModuleList([Float32Linear(weight(), None, BF16), layer(), static()]), max_m=9, tune=72)
    entries = {key: set(each) for key, each in tables.read(path).items()}
    assert entries == {"sm_80 w4a16_32x256": {1, 8, 16}, "sm_80 w8a8_32x256": {1, 8, 16}}
    assert {spec.problem.out_dtype for spec in timed} == {"bf16"}


def test_tuning_logs_its_advice_and_keeps_the_random_state(timed, capsys, caplog):
    model, state = layer(), torch.get_rng_state()
    with caplog.at_level(logging.INFO, "kgen"):
        path = kgen.warmup(model, max_m=8, tune=1.5)
    assert not capsys.readouterr().out and torch.equal(torch.get_rng_state(), state)
    assert f"{path} in KGEN_TABLES" in caplog.text and "1 of 2 entries" in caplog.text


def test_the_cache_command_leaves_the_table_and_its_journal(timed, folder):
    path = kgen.warmup(layer(), max_m=1, tune=1)
    assert command(["cache", "verify"]) == command(["cache", "prune", "--older-than", "0"]) == 0
    assert sorted(each.name for each in folder.iterdir()) == [path.name, f"{path.name}.journal"]


@pytest.mark.gpu
def test_a_tuned_model_runs_without_compiling(folder, monkeypatch):
    # One problem and two M buckets, since the compiles that the tuner has started outlast its time.
    w = kgen.quantize(torch.randn(384, 640, device="cuda"), "w4a16")
    model, x = Sequential(kgen.Linear(w)), torch.randn(8, 640, device="cuda", dtype=BF16)
    expected = x.float() @ w.dequantize().T
    path = kgen.warmup(model, max_m=8, tune=3)
    if not tables.read(path):  # the time went on compiling, so the next call starts by measuring
        kgen.warmup(model, max_m=8, tune=3)
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    monkeypatch.setattr(dispatch, "ranked", forbid)
    for m in (1, 2, 5, 8):
        assert relative_error(model(x[:m]), expected[:m]) < 0.02
    (entries,) = tables.read(path).values()
    assert path.parent == folder and kgen.get_kernel("w4a16", 1, 384, 640).spec.tiling == entries[1]
