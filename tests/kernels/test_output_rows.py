"""Each Hopper epilogue is right, and writes nothing else, however N aligns the output's rows."""

import pytest

from generators.case import Case
from generators.check import check
from generators.shapes import EXPERTS
from kgen.formats import Format
from kgen.jit.program import HOPPER
from kgen.kernels.mainloops import WgmmaRsSpec, WgmmaSsSpec
from kgen.kernels.problem import Problem
from kgen.runtime.devices import required_gpu
from kgen.select import dispatch


@pytest.mark.parametrize("n", [129, 130, 132, 136])
@pytest.mark.parametrize(
    ("kind", "scheme", "columns", "experts"),
    [
        (WgmmaRsSpec, "w4a8", 16, 0),
        (WgmmaRsSpec, "w4a8", 96, EXPERTS),
        (WgmmaSsSpec, "w8a8", 48, 0),
        (WgmmaSsSpec, "w8a8", 96, EXPERTS),
    ],
)
@pytest.mark.parametrize(("out_dtype", "staging"), [("bf16", 1), ("f32", 0)])
def test_every_alignment(device, kind, scheme, columns, experts, n, out_dtype, staging):
    if required_gpu(device).arch != HOPPER:
        pytest.skip("wgmma needs Hopper")
    layer = Problem(Format(scheme), n, 128, HOPPER, out_dtype=out_dtype, experts=experts)
    spec = kind(layer, warpgroups=1, row_tiles=1, columns=columns, staging=staging)
    assert spec.fault() is None
    assert check(Case(layer, spec), device) is None


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("n", [13653, 1710, 3420])
def test_many_unaligned_rows_are_staged(scheme, n):
    assert dispatch.dispatch_table(Problem(Format(scheme), n, 1280, HOPPER), False).choose(4096, 132).staging
