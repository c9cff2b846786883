"""DeepGEMM's casts to e4m3. Each scale is max(largest magnitude, 1e-4) / 448, or the next power of two."""

from __future__ import annotations

import torch

from kgen.common.checks import FLOATS, checked_matrix
from kgen.common.sizes import ceil_div, float_name
from kgen.compat import _borrow
from kgen.compat._fp8_options import check_flag, check_gran_k
from kgen.compat._fp8_sm_limit import limited_gpu
from kgen.compat._scale_layouts import exponent_words
from kgen.errors import ArgumentError
from kgen.formats.activations.e4m3 import FP8_BLOCK, quantize_e4m3
from kgen.formats.weights.fp8 import quantize_e4m3_blocks
from kgen.jit.driver import Gpu
from kgen.kernels.compat import CastTilesSpec
from kgen.runtime.arguments import aligned_rows


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = FP8_BLOCK, use_packed_ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [..., K], and a float32 scale for each 128 values of a row: [..., ceil(K / 128)].

    `use_packed_ue8m0` gives the scales as int32 [..., ceil(K / 512)], four exponent bytes to a word.
    """
    x = _checked(x, use_ue8m0, gran_k)
    gpu = limited_gpu(x.device)
    check_flag("use_packed_ue8m0", use_packed_ue8m0)
    if use_packed_ue8m0 and not use_ue8m0:
        raise ArgumentError("use_ue8m0 must be True where use_packed_ue8m0 is; got False")
    if gpu is None:
        values, scales = quantize_e4m3(x, FP8_BLOCK, use_ue8m0)
    else:
        values, scales = _borrow.quantizer(gpu, "fp8", x.shape[-1], x.dtype, ue8m0=use_ue8m0)(
            x, _borrow.NO_STATIC_SCALE, row_major=True
        )
    if use_packed_ue8m0:
        whole_words = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4), value=1.0)
        scales = exponent_words(whole_words)
    return values.contiguous(), scales.contiguous()


def per_channel_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = FP8_BLOCK
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [M, N], and a float32 scale for each 128 values of a column: [ceil(M / 128), N]."""
    x = _checked(checked_matrix("x", x, FLOATS, "M, N"), use_ue8m0, gran_k)
    if gpu := limited_gpu(x.device):
        return _cast_tiles(gpu, x, use_ue8m0, by_column=True)
    values, scales = quantize_e4m3(x.T, FP8_BLOCK, use_ue8m0)
    return values.T.contiguous(), scales.T.contiguous()


def per_block_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = FP8_BLOCK
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [N, K], and a float32 scale for each 128x128 block: [ceil(N / 128), ceil(K / 128)]."""
    x = _checked(checked_matrix("x", x, FLOATS, "N, K"), use_ue8m0, gran_k)
    if gpu := limited_gpu(x.device):
        return _cast_tiles(gpu, x, use_ue8m0, by_column=False)
    return quantize_e4m3_blocks(x, use_ue8m0)


def _checked(x: torch.Tensor, use_ue8m0: bool, gran_k: int) -> torch.Tensor:
    check_flag("use_ue8m0", use_ue8m0)
    check_gran_k(gran_k)
    return _borrow.checked_tokens("x", x, FLOATS)


def _cast_tiles(gpu: Gpu, x: torch.Tensor, ue8m0: bool, by_column: bool) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = x.shape
    down, across = ceil_div(rows, FP8_BLOCK), ceil_div(columns, FP8_BLOCK)
    values = x.new_empty((rows, columns), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((down, columns if by_column else across), dtype=torch.float32)
    if rows:
        launch = _borrow.helper(gpu, CastTilesSpec, columns, float_name("x", x.dtype), ue8m0, by_column)
        x, address, pitch = aligned_rows(x, rows, columns)
        launch(
            down,
            across,
            CastTilesSpec.params.pack(address, pitch, values.data_ptr(), scales.data_ptr(), rows),
        )
    return values, scales
