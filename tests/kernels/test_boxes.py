"""A tile at a dense layer's edge loads no row past the end, which TMA is slow to fill."""

import pytest

import kgen
from kgen.formats import Format
from kgen.jit.program import HOPPER
from kgen.kernels.mainloops import WgmmaRsSpec, WgmmaSsSpec, wgmma
from kgen.kernels.problem import Problem
from tests.emulator import KernelFault, emulated
from tests.layers import assert_matches_reference, normal, random_weight

pytestmark = pytest.mark.usefixtures("emulator")

K = 256


def multiply(kind, scheme, m, n, pair):
    spec = kind(Problem(Format(scheme), n, K, HOPPER), warpgroups=1, row_tiles=1, columns=64, pair=pair)
    with emulated() as gpu:
        gpu.fills_rows = False
        w, x = random_weight(scheme, n, K, "cpu"), normal(m, K, device="cpu")
        assert_matches_reference(kgen.get_kernel(scheme, m, n, K, spec=spec)(x, w), x, w)


@pytest.mark.parametrize(("n", "pair"), [(70, 1), (70, 2), (130, 2)])
@pytest.mark.parametrize(("kind", "scheme"), [(WgmmaRsSpec, "w4a16"), (WgmmaSsSpec, "fp8")])
def test_no_box_passes_the_last_row(kind, scheme, n, pair):
    for m in (1, 32, 33, 64, 65, 96, 127):
        multiply(kind, scheme, m, n, pair)


def test_a_whole_box_would(monkeypatch):
    monkeypatch.setattr(wgmma, "busiest", lambda problem, m: 0)
    with pytest.raises(KernelFault, match="passes the last row"):
        multiply(WgmmaSsSpec, "fp8", 65, 70, 1)
