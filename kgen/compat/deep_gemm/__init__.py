"""DeepGEMM's FP8 GEMMs, its casts and its scale layouts."""

from kgen.common.sizes import round_up as round_up
from kgen.compat._fp8_gemm import fp8_gemm_nt, m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nt_masked
from kgen.compat._fp8_sm_limit import get_num_sms, set_num_sms
from kgen.compat._scale_layouts import transform_sf_into_required_layout
from kgen.compat.deep_gemm import utils
from kgen.compat.deep_gemm.utils import *  # noqa: F403

fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked

__all__ = [
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "get_num_sms",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_num_sms",
    "transform_sf_into_required_layout",
    "utils",
]
__all__ += utils.__all__
