"""The legal specializations of a kernel's problem, for `get_kernel(..., spec=)`."""

from kgen.jit.program import TYPICAL_SMS
from kgen.kernels.space import M_BUCKETS as ANCHORS
from kgen.kernels.space import candidates, specs
from kgen.kernels.space import m_buckets as anchors

__all__ = ["ANCHORS", "TYPICAL_SMS", "anchors", "candidates", "specs"]
