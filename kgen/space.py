"""The legal specializations of a kernel's problem, for `get_kernel(..., spec=)`."""

from kgen.kernels.space import M_BUCKETS as ANCHORS
from kgen.kernels.space import TYPICAL_SMS, candidates, specs
from kgen.kernels.space import m_buckets as anchors

__all__ = ["ANCHORS", "TYPICAL_SMS", "anchors", "candidates", "specs"]
