"""Kernels and specs that the first release pickled name modules that have moved."""

from pathlib import Path

from tests.sandbox import python

SCRIPT = """
import pickle, sys
kernels = pickle.loads(open(sys.argv[1], "rb").read())
import kgen
for each in kernels:
    spec = getattr(each, "spec", each)
    layer = spec.layer
    print(type(each).__name__, layer.format, layer.n, layer.k, layer.dtype, layer.arch)
assert kernels[0].spec == kgen.get_kernel("w4a16", 1, 64, 256, arch="sm_80", group_size=64).spec
held = kgen.get_kernel("fp8", 300, 256, 512, dtype="float16", arch="sm_90a", spec=kernels[2])
assert held.spec == kernels[1].spec
print(kernels[1].spec.tiling, kernels[1].cubin[1:4].decode())
"""


def test_they_open_in_a_fresh_process():
    assert python("-c", SCRIPT, Path(__file__).with_name("release-1-kernels.pickle")).splitlines() == [
        "Kernel Format('w4a16', group_size=64) 64 256 bf16 sm_80",
        "Kernel Format('fp8') 256 512 f16 sm_90a",
        "WgmmaSsSpec Format('fp8') 256 512 f16 sm_90a",
        "wgmma_ss warpgroups=1 row_tiles=1 columns=96 split=2 pair=1 blocks=1 resident=1 staging=0 ELF",
    ]
