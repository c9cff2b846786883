"""The tuner, from its command line, with a pretend GPU that times kernels and a clock that only it moves."""

import errno
import json
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kgen
from kgen.formats.weights.borrowed import laid_out
from kgen.jit import jobs
from kgen.jit.jobs import compile_all
from kgen.kernels.mainloops import MmaSpec
from kgen.kernels.problem import Problem
from kgen.runtime import devices
from kgen.select import dispatch, tables
from kgen.tune import main
from kgen.tuning import bench, search

LAYER, M = Problem(kgen.Format("w4a16"), 64, 256, "sm_80"), 8
KEY, CANDIDATES = tables.key_of(LAYER, False), dispatch.ranked(LAYER, M, False)
UNLISTED = MmaSpec(LAYER, tokens=6, row_tiles=1, warps_n=1, warps_k=1, depth=1)


def usual_time(spec):
    return 10 + zlib.crc32(spec.tiling.encode()) % 9000 / 100


FASTEST, RUNNER_UP = sorted(CANDIDATES, key=usual_time)[:2]


class Rig:
    """Each measurement takes a second. `outcomes` gives a spec another time, or an exception to raise."""

    def __init__(self, path):
        self.path, self.journal = path, path.with_name(path.name + ".journal")
        self.card, self.timed, self.outcomes, self.builds = "a card", [], {}, {}

    def bench(self, problem):
        return SimpleNamespace(
            problem=problem, prepare=lambda m, floats: None, microseconds=self.microseconds
        )

    def microseconds(self, spec):
        self.timed.append(spec)
        if isinstance(outcome := self.outcomes.get(spec, usual_time(spec)), BaseException):
            raise outcome
        return outcome

    def compile_all(self, programs, **options):
        return [jobs.Result(program, **self.builds.get(program.name, {})) for program in programs]

    def tune(self, *flags, budget=1000, scheme="w4a16"):
        self.timed.clear()
        usual = "--scheme", scheme, "--shape", "64x256", "--m", M, "--table", self.path, "--budget", budget
        return main([*map(str, usual), *flags])

    def start_from(self, spec):
        tables.write(self.path, {KEY: {M: spec.tiling}}, self.card)

    @property
    def entry(self):
        return tables.read(self.path).get(KEY, {}).get(M)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig, gpu = Rig(tmp_path / "my table.json"), SimpleNamespace(arch=LAYER.arch, driver_version=None)
    monkeypatch.delenv("KGEN_TABLES", raising=False)
    monkeypatch.setattr(search, "Bench", rig.bench)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: len(rig.timed)))
    monkeypatch.setattr(jobs, "compile_all", rig.compile_all)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: rig.card)
    for module in devices, search:
        monkeypatch.setattr(module, "required_gpu", lambda device: gpu)
    return rig


def test_the_fastest_kernel_reaches_the_table_and_then_selection(rig, monkeypatch, capsys):
    assert rig.tune() == 0
    assert sorted(rig.timed, key=CANDIDATES.index) == CANDIDATES
    assert f"export KGEN_TABLES='{rig.path}'" in capsys.readouterr().out
    monkeypatch.setenv("KGEN_TABLES", str(rig.path))
    assert dispatch.dispatch_table(LAYER, True).choose(M, 108) == FASTEST


def test_candidates_are_really_compiled(rig, monkeypatch):
    monkeypatch.setattr(jobs, "compile_all", compile_all)
    monkeypatch.setattr(dispatch, "ranked", lambda *point: [RUNNER_UP, FASTEST])
    assert rig.tune("-j", "1") == 0 and rig.entry == FASTEST.tiling


def test_float_input_gets_an_entry_of_its_own_where_a_gemm_can_quantize(rig):
    assert rig.tune("--m", "1", "--m", "1", scheme="w8a8", budget=36) == 0
    points = {key.removeprefix("sm_80 "): set(each) for key, each in tables.read(rig.path).items()}
    assert points == {"w8a8_64x256": {1, M}, "w8a8_64x256 floats": {1}}


def test_a_run_stops_at_its_budget_and_the_next_carries_on(rig):
    rig.tune(budget=5)
    first = list(rig.timed)
    assert len(first) == 5 and rig.entry == min(first, key=usual_time).tiling
    rig.tune()
    assert sorted(first + rig.timed, key=CANDIDATES.index) == CANDIDATES and rig.entry == FASTEST.tiling


def test_a_budget_too_small_for_every_entry_is_reported(rig, capsys):
    rig.tune("--m", "16", budget=1)
    assert "1 of 2 entries are still missing" in capsys.readouterr().out


def test_other_entries_are_kept(rig):
    tables.write(rig.path, {KEY: {1: "kept"}, "another layer": {M: "kept"}}, rig.card)
    rig.tune()
    assert tables.read(rig.path) == {KEY: {1: "kept", M: FASTEST.tiling}, "another layer": {M: "kept"}}


def test_a_lost_table_is_rebuilt_from_its_journal(rig):
    rig.tune()
    rig.path.unlink()
    rig.tune()
    assert not rig.timed and rig.entry == FASTEST.tiling


@pytest.mark.parametrize("budget", [1, 2, 1000])
@pytest.mark.parametrize("build", [{}, {"spill_bytes": 8}], ids=str)
@pytest.mark.parametrize("spec", [CANDIDATES[-1], UNLISTED], ids=["a candidate", "unlisted"])
def test_an_entry_without_a_journal_is_not_lost_to_a_slower_kernel(rig, spec, build, budget):
    rig.start_from(spec)
    rig.outcomes[spec], rig.builds[spec.name] = 1.0, build
    rig.tune(budget=budget)
    assert rig.timed and rig.entry == spec.tiling


def test_an_entry_newer_than_the_journal_is_measured_before_it_is_judged(rig):
    rig.tune()
    rig.start_from(UNLISTED)
    rig.outcomes[UNLISTED] = 500.0
    rig.tune()
    assert rig.timed == [UNLISTED] and rig.entry == FASTEST.tiling


def test_a_short_run_does_not_overrule_a_better_table_that_is_in_use(rig, tmp_path, monkeypatch):
    tables.write(tmp_path / "in use.json", {KEY: {M: UNLISTED.tiling}}, "another card")
    monkeypatch.setenv("KGEN_TABLES", str(tmp_path / "in use.json"))
    rig.outcomes[UNLISTED] = 1.0
    rig.tune(budget=3)
    assert rig.entry == UNLISTED.tiling


def test_a_wrong_kernel_is_named_and_leaves_the_table(rig, capsys):
    rig.start_from(FASTEST)
    rig.outcomes[FASTEST] = bench.WrongResultError("way off")
    assert rig.tune() == 1
    assert f"{FASTEST.name} gave a wrong result" in capsys.readouterr().err
    assert rig.entry == RUNNER_UP.tiling


def test_kernels_that_spill_or_do_not_compile_are_never_run(rig, capsys):
    rig.builds = {FASTEST.name: {"spill_bytes": 8}, RUNNER_UP.name: {"failure": "it did not compile"}}
    rig.tune()
    assert set(CANDIDATES) - set(rig.timed) == {FASTEST, RUNNER_UP}
    assert "it did not compile" in capsys.readouterr().err


def test_an_entry_that_does_not_compile_goes_unless_nothing_compiles(rig):
    rig.start_from(FASTEST)
    rig.builds = {spec.name: {"failure": "the disk is full"} for spec in CANDIDATES}
    rig.tune()
    assert rig.entry == FASTEST.tiling
    rig.builds = {FASTEST.name: {"failure": "it did not compile"}}
    rig.tune()
    assert rig.entry == RUNNER_UP.tiling


def test_a_kernel_that_faults_is_named_and_the_next_run_goes_round_it(rig, capsys):
    rig.start_from(FASTEST)
    rig.outcomes[FASTEST] = RuntimeError("CUDA error: an illegal memory access was encountered")
    assert rig.tune() == 2 and rig.entry is None
    assert f"{FASTEST.name} faulted" in capsys.readouterr().err
    assert rig.tune() == 0 and FASTEST not in rig.timed and rig.entry == RUNNER_UP.tiling


@pytest.mark.parametrize(("ending", "status"), [(KeyboardInterrupt, 130), (torch.cuda.OutOfMemoryError, 2)])
def test_a_kernel_is_not_blamed_for_the_end_of_one_run(rig, ending, status):
    rig.start_from(FASTEST)
    rig.outcomes[FASTEST] = ending()
    assert rig.tune() == status
    rig.outcomes.clear()
    assert rig.tune() == 0 and rig.entry == FASTEST.tiling


def test_a_kernel_that_ends_two_runs_is_taken_to_hang(rig):
    rig.outcomes[FASTEST] = KeyboardInterrupt()
    assert [rig.tune() for _ in range(3)] == [130, 130, 0] and rig.entry == RUNNER_UP.tiling


def with_bad_lines(text):
    setting, *_ = json.loads(text.splitlines()[0])
    ends = [M, FASTEST.tiling, "1.0"], [M, "x", -1], [[M], "x", 1], [M, ["x"], 1], [M, "x", float("nan")]
    return text + "".join(f"{json.dumps([setting, KEY, *end])}\n" for end in ends) + '7\n"five!"\n\0\0\n'


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.rstrip().encode(),
        lambda text: (text + text[:50]).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: with_bad_lines(text).encode("utf-8-sig") + b"\xff\n",
    ],
    ids=["no last newline", "cut short", "saved on Windows", "bad lines"],
)
def test_a_damaged_journal_keeps_its_good_lines(rig, damage):
    rig.tune(budget=5)
    rig.journal.write_bytes(damage(rig.journal.read_text()))
    assert rig.tune() == 0 and len(rig.timed) == len(CANDIDATES) - 5
    assert rig.tune() == 0 and not rig.timed and rig.entry == FASTEST.tiling


def test_another_cards_table_is_refused_and_one_that_names_no_card_is_extended(rig, capsys):
    tables.write(rig.path, {KEY: {M: RUNNER_UP.tiling}}, "another card")
    before = rig.path.read_bytes()
    assert rig.tune() == 2 and not rig.timed and rig.path.read_bytes() == before
    assert "tuned on another card, and this GPU is a card" in capsys.readouterr().err
    tables.write(rig.path, {KEY: {M: RUNNER_UP.tiling}}, "")
    assert rig.tune() == 0 and rig.entry == FASTEST.tiling


def test_another_cards_journal_counts_for_nothing(rig):
    rig.tune()
    rig.path.unlink()
    rig.card = "another card"
    rig.tune()
    assert len(rig.timed) == len(CANDIDATES)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--scheme w5a5", "scheme must be one of"),
        ("--scheme fp8", "FP8 tensor cores"),
        ("--shape 64", "--shape must be NxK"),
        ("--m 0", "--m must be from 1"),
        ("--budget 0", "--budget must be from 1"),
        ("-j 0", "--jobs must be from 1"),
        ("--dtype int8", "--dtype must be"),
        ("--table no/folder.json", "cannot write no/folder.json"),
        ("--table .", "cannot read ."),
    ],
)
def test_a_bad_argument_is_one_line_and_costs_nothing(rig, flags, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert rig.tune(*flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not rig.timed and not list(tmp_path.iterdir())


def test_a_table_that_cannot_be_replaced_fails_before_any_tuning(rig, monkeypatch, capsys):
    def refuse(draft, target):
        raise OSError(errno.EBUSY, "Device or resource busy")  # as for a file mounted into a container

    rig.start_from(RUNNER_UP)
    monkeypatch.setattr(Path, "replace", refuse)
    assert rig.tune() == 2 and not rig.timed
    assert "cannot write" in capsys.readouterr().err and list(rig.path.parent.iterdir()) == [rig.path]


def test_a_file_that_is_not_a_table_is_left_alone(rig):
    rig.path.write_text('{"hidden_size": 4096}')
    assert rig.tune() == 2 and rig.path.read_text() == '{"hidden_size": 4096}'


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_the_bench_times_a_right_kernel_and_refuses_a_wrong_one(scheme):
    spec = kgen.get_kernel(scheme, M, 64, 256).spec
    timer = bench.Bench(spec.problem)
    timer.prepare(M, floats=True)
    assert timer.microseconds(spec) > 0
    short = MmaSpec(replace(spec.problem, n=48), M, 1, 1, 1, 1)  # leaves the last channels unwritten
    with pytest.raises(bench.WrongResultError):
        timer.microseconds(short)


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{"experts": 4}, {"weights": laid_out(kgen.Format("fp8"), "rows")}])
def test_the_bench_times_experts_and_borrowed_weights(changes):
    problem = replace(kgen.get_kernel("fp8", M, 64, 256).spec.problem, **changes)
    timer = bench.Bench(problem)
    timer.prepare(M, floats=False)
    assert timer.microseconds(dispatch.ranked(problem, M, floats=False)[0]) > 0


@pytest.mark.gpu
def test_the_bench_does_not_keep_memory_for_each_kernel_that_it_times():
    spec = kgen.get_kernel("w4a16", 2048, 2048, 256).spec
    timer = bench.Bench(spec.problem)
    timer.prepare(2048, floats=False)
    reserved = []
    for _ in range(8):
        timer.microseconds(spec)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
