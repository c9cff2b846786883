"""`deep_gemm.utils.math`: the casts to e4m3, and integer rounding."""

from __future__ import annotations

from kgen.common.sizes import round_up
from kgen.compat._fp8_casts import per_block_cast_to_fp8, per_channel_cast_to_fp8, per_token_cast_to_fp8

__all__ = ["align", "ceil_div", "per_block_cast_to_fp8", "per_channel_cast_to_fp8", "per_token_cast_to_fp8"]


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    """`x` rounded up to a multiple of `y`."""
    return round_up(x, y)
