"""Work and memory grow in proportion to what is asked for. Nothing here is timed."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import kgen
from kgen.kernels.problem import Problem
from kgen.runtime.usage import needed
from tests.layers import normal


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return result, torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("scheme", "experts"), [("w4a16", 8), ("w4a4", 8), ("fp8", 8), ("nvfp4", 8), ("w2a8", 16), ("w3a16", 16)]
)
def test_quantizing_experts_holds_little_beside_the_result(scheme, experts):
    weight = normal(1, 8192, 512).expand(experts, -1, -1)
    w, peak = peak_bytes(lambda: kgen.quantize(weight, scheme))
    assert 1 <= peak / sum(tensor.nbytes for tensor in w.tensors.values()) < 1.5
    assert torch.equal(
        w.shard(0, experts - 1, experts).dequantize()[0], kgen.quantize(weight[0], scheme).dequantize()
    )


def test_a_tables_points_cost_linear_work(tmp_path, monkeypatch):
    def calls_for(points):
        tiling = "mma tokens=1 row_tiles=1 warps_n=1 warps_k=1 depth=1 fused=0"
        table = {"version": 1, "layers": {"sm_80 w4a16_16x128": dict.fromkeys(range(1, points), tiling)}}
        (path := tmp_path / f"{points}.json").write_text(json.dumps(table))
        monkeypatch.setenv("KGEN_TABLES", str(path))
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            assert kgen.get_kernel("w4a16", points % 7, 16, 128, arch="sm_80").spec.tiling == tiling
        finally:
            sys.setprofile(None)
        return len(events)

    calls_for(20)  # which compiles
    assert calls_for(1600) < 5 * calls_for(400)


def test_recording_reads_each_line_once(tmp_path, monkeypatch):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    monkeypatch.setenv("KGEN_RECORD", str(path := tmp_path / "used.jsonl"))
    before = bytes_read()
    for n in [*range(1, 501)] * 2:
        with needed(Problem(kgen.Format("w8a8"), n, 64, "sm_80")):
            pass
    assert bytes_read() - before < 5 * path.stat().st_size
    assert [json.loads(line)["n"] for line in path.read_text().splitlines()] == [*range(1, 501)]
