"""Every scheme in plain PyTorch: what kernels are tested against, and what CPU tensors run.

It works on unpacked codes and never imports `packing`, so that a packing fault cannot cancel out. Sums are
float64, which holds every integer sum exactly. Callers check the arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch

from kgen.activation import Activation
from kgen.formats import FP8_BLOCK, ceil_div, hadamard_size, scheme_of
from kgen.formats.plain import PlainWeight, in_groups, row_chunks
from kgen.formats.rotation import hadamard, unrotate

NORM_EPS = 1e-12
_FLOAT32_EXPONENT = 0x7F800000
_FLOAT32_FRACTION = 0x007FFFFF


def quantize_int8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 [..., K], and a float32 scale for each token."""
    x = x.detach().float()
    largest = x.abs().amax(-1).clamp_min(1e-10)
    values = (x * (largest.reciprocal() * 127).unsqueeze(-1)).round()
    return values.nan_to_num(0.0).to(torch.int8), largest * (1 / 127)


def e4m3_scales(largest: torch.Tensor, ue8m0: bool) -> torch.Tensor:
    scales = largest.float().clamp_min(1e-4) * (1 / 448)
    if not ue8m0:
        return scales
    powers = ((scales.view(torch.int32) + _FLOAT32_FRACTION) & _FLOAT32_EXPONENT).view(torch.float32)
    return torch.where(scales.isnan(), scales, powers)


def to_e4m3(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (x.float() * scales.reciprocal()).to(torch.float8_e4m3fn)


def quantize_e4m3(x: torch.Tensor, size: int, ue8m0: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [..., K], and a float32 scale for each `size` values: [..., ceil(K / size)]."""
    groups = in_groups(x.detach(), size)
    scales = e4m3_scales(groups.abs().amax(-1), ue8m0)
    return to_e4m3(groups, scales.unsqueeze(-1)).flatten(-2)[..., : x.shape[-1]].contiguous(), scales


def quantize_e4m3_blocks(x: torch.Tensor, ue8m0: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 [N, K], and a float32 scale for each 128x128 block."""
    n, k = x.shape
    groups = in_groups(x.detach(), FP8_BLOCK)
    scales = e4m3_scales(in_groups(groups.abs().amax(-1).T, FP8_BLOCK).amax(-1).T.contiguous(), ue8m0)
    by_row = scales.repeat_interleave(FP8_BLOCK, 0)[:n, :, None]
    return to_e4m3(groups, by_row).flatten(1)[:, :k].contiguous(), scales


def quantize_static(
    x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Saturated int8 or e4m3 [..., K], and for each token `scale`, or NaN if the token is not finite."""
    x = x.detach().float()
    scales = x.abs().amax(-1) * 0 + scale[0]
    values = x * scales.reciprocal().unsqueeze(-1)
    if dtype.is_floating_point:
        return values.clamp(-448, 448).to(dtype), scales
    return values.round().clamp(-128, 127).nan_to_num(0.0).to(dtype), scales


def quantize_rotated(
    x: torch.Tensor,
    permutation: torch.Tensor,
    signs: torch.Tensor,
    boundaries: torch.Tensor,
    size: int,
    inv_sqrt_block: float | None = None,
    eps: float = NORM_EPS,
) -> tuple[torch.Tensor, torch.Tensor]:
    """uint8 codes [..., K] of the rotated unit rows, and the rows' float32 norms."""
    x = x.detach().float()
    norms = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float64).float()
    rotated = hadamard(x.index_select(-1, permutation) * signs, size)
    unit = rotated * (size**-0.5 if inv_sqrt_block is None else inv_sqrt_block) / (norms.unsqueeze(-1) + eps)
    codes = torch.bucketize(unit.contiguous(), boundaries.contiguous(), out_int32=True)
    return codes.masked_fill_(unit.isnan(), 0).to(torch.uint8), norms  # no boundary is below a NaN


def to_nibbles(codes: torch.Tensor) -> torch.Tensor:
    pairs = in_groups(codes, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def from_nibbles(values: torch.Tensor, k: int) -> torch.Tensor:
    return torch.stack((values & 15, values >> 4), dim=-1).flatten(-2)[..., :k]


def quantize_activation(x: torch.Tensor, layer: PlainWeight) -> Activation:
    format, k = layer.format, x.shape[-1]
    if coding := layer.coding:
        size = hadamard_size(format, k)
        codes, scales = quantize_rotated(x, coding.permutation, coding.signs, coding.boundaries, size)
        values = to_nibbles(codes)
    elif layer.input_scale is not None:
        values, scales = quantize_static(x, layer.input_scale, layer.codes.dtype)
    elif scheme_of(format).activation == "e4m3":
        values, scales = quantize_e4m3(
            x, FP8_BLOCK if format.activation_scale == "block" else k, format.ue8m0
        )
    else:
        values, scales = quantize_int8(x)
    return Activation(values.contiguous(), scales.contiguous(), format, x.dtype)


def linear(
    x: torch.Tensor | Activation,
    layer: PlainWeight,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    n, k = layer.codes.shape
    if isinstance(x, torch.Tensor) and scheme_of(layer.format).activation != "float":
        x = quantize_activation(x, layer)
    tokens = _token_operands(x, layer)
    y = torch.empty((*tokens.shape[:-1], n), dtype=out_dtype or x.dtype, device=tokens.device)
    for rows in row_chunks(n, max(k, tokens.numel() // k)):
        # Adding zero turns a float sum's -0 into the 0 that an integer sum gives.
        part = (tokens @ _weight_operands(layer, rows).T + 0.0).float()
        if isinstance(x, Activation) and layer.coding:
            part = part * ((x.scales.unsqueeze(-1) * layer.scales[rows]) * layer.coding.steps.prod())
        elif isinstance(x, Activation) and x.values.dtype == torch.int8:
            part = (part * x.scales.unsqueeze(-1)) * layer.scales[rows]
        y[..., rows] = (part if bias is None else part + bias[rows].float()).detach()
    return y


def grouped_linear(
    x: torch.Tensor | Activation,
    expert: Callable[[int], PlainWeight],
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    rows: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Writes the rows that `offsets` gives to an expert. A row that names no token is one of zeros."""
    bounds = offsets.clamp(0, len(out)).tolist()
    for index, (first, end) in enumerate(pairwise(bounds)):
        if first < end:
            own = torch.arange(first, end, device=out.device) if rows is None else rows[first:end]
            own_bias = None if bias is None else bias[index]
            out[first:end] = linear(_picked(x, own), expert(index), own_bias, out.dtype)


def _picked(x: torch.Tensor | Activation, rows: torch.Tensor) -> torch.Tensor | Activation:
    if isinstance(x, Activation):
        values, scales = _rows_of(x.values.view(torch.uint8), rows), _rows_of(x.scales, rows)
        return Activation(values.view(x.values.dtype), scales, x.format, x.dtype)
    return _rows_of(x.detach(), rows)


def _rows_of(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    picked, exists = tensor.new_zeros((len(rows), *tensor.shape[1:])), (rows >= 0) & (rows < len(tensor))
    picked[exists] = tensor[rows[exists]]
    return picked


def dequantize(layer: PlainWeight) -> torch.Tensor:
    n, k = layer.codes.shape
    weight = torch.empty((n, k), dtype=torch.float32, device=layer.codes.device)
    for rows in row_chunks(n, k):
        values = _weight_operands(layer, rows)
        if coding := layer.coding:
            size = hadamard_size(layer.format, k)
            values = unrotate(values * coding.steps[0], coding.permutation, coding.signs, size)
        if scheme_of(layer.format).scale_rule in ("rows", "norms"):
            values = values * layer.scales[rows, None]
        weight[rows] = values
    return weight


def _token_operands(x: torch.Tensor | Activation, layer: PlainWeight) -> torch.Tensor:
    """float64 [..., K]. Integers come unscaled, so that their sums are exact."""
    k = layer.codes.shape[1]
    if isinstance(x, torch.Tensor):
        return x.detach().double()
    if layer.coding:
        return layer.coding.codebooks[1].double()[from_nibbles(x.values, k).int()]
    if x.values.dtype == torch.int8:
        return x.values.double()
    values, scales = x.values.detach().double(), x.scales.detach()
    if x.format.activation_scale == "token":
        return values * scales.unsqueeze(-1)
    return values * _spread(block_scales(scales, k), FP8_BLOCK, k)


def block_scales(scales: torch.Tensor, k: int) -> torch.Tensor:
    """float32 [..., ceil(K / 128)], from the same or from packed UE8M0."""
    if scales.dtype == torch.float32:
        return scales
    exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
    return (exponents[..., : ceil_div(k, FP8_BLOCK)] << 23).view(torch.float32)


def _weight_operands(layer: PlainWeight, rows: slice) -> torch.Tensor:
    """float64 [rows, K]. Where activations are integers, these come unscaled too."""
    format, codes, k = layer.format, layer.codes[rows], layer.codes.shape[1]
    if layer.coding:
        return layer.coding.codebooks[0].double()[codes.int()]
    if scheme_of(format).grouped:
        return _grouped_weights(layer, rows)
    values = codes.double()
    if codes.dtype == torch.int8:
        return values
    if format.weight_scale == "block":
        # DeepGEMM's drop-in may bring a row of scales for every row of the weight.
        repeats = 1 if len(layer.scales) == len(layer.codes) else FP8_BLOCK
        return values * _spread(layer.scales.repeat_interleave(repeats, 0)[rows], FP8_BLOCK, k)
    return values * (layer.scales[rows, None] if format.weight_scale == "row" else layer.scales)


def _grouped_weights(layer: PlainWeight, rows: slice) -> torch.Tensor:
    format, codes, k = layer.format, layer.codes[rows], layer.codes.shape[1]

    def by_column(by_group: torch.Tensor) -> torch.Tensor:
        own = by_group[rows]
        return _spread(own, format.group_size or k, k) if layer.g_idx is None else own[:, layer.g_idx]

    if layer.zeros is not None:
        values = codes.double() - by_column(layer.zeros)
    else:
        levels = layer.scales.new_tensor(scheme_of(format).levels) if layer.levels is None else layer.levels
        values = levels.double()[codes.int()]
    values = values * by_column(layer.scales)
    return values if layer.global_scale is None else values / layer.global_scale[rows, None]


def _spread(by_group: torch.Tensor, size: int, k: int) -> torch.Tensor:
    return by_group.repeat_interleave(size, -1)[..., :k]
