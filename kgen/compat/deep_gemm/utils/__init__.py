"""`deep_gemm.utils`: the names of `layout` and `math` together."""

from kgen.compat.deep_gemm.utils import layout, math
from kgen.compat.deep_gemm.utils.layout import *  # noqa: F403
from kgen.compat.deep_gemm.utils.math import *  # noqa: F403

__all__ = []
__all__ += layout.__all__
__all__ += math.__all__
