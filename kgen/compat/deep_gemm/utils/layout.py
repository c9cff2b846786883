"""`deep_gemm.utils.layout`: the scale layouts, and the alignment of each expert's rows."""

from __future__ import annotations

from kgen.compat._fp8_options import check_only
from kgen.compat._scale_layouts import (
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size,
)
from kgen.kernels.problem import INDEXED_TOKENS

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
]


def get_mk_alignment_for_contiguous_layout() -> int:
    return INDEXED_TOKENS


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The kernels have one alignment, so it is the best for any load."""
    return INDEXED_TOKENS


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Refuses any alignment but the kernels' own. vLLM sets it round each layer of experts."""
    check_only("new_value", new_value, INDEXED_TOKENS, "each expert's rows start at a multiple of that")


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
