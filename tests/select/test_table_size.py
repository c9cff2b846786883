"""Work grows in proportion to a table's size. Nothing here is timed."""

import json
import sys

import kgen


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
