"""Recording's work grows in proportion to what is recorded. Nothing here is timed."""

import json
from pathlib import Path

import kgen
from kgen.kernels.problem import Problem
from kgen.runtime.usage import needed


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
