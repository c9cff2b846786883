"""The legal specializations of a kernel's problem, for `get_kernel(..., spec=)`."""

from kgen.kernels.space import ANCHORS, TYPICAL_SMS, anchors, candidates, specs

__all__ = ["ANCHORS", "TYPICAL_SMS", "anchors", "candidates", "specs"]
