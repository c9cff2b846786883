"""Float weights to codes and scales, by rounding to the nearest level, with no calibration data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kgen.common.checks import FLOATS, check_finite, checked_matrix, refuse_capture
from kgen.formats import Format, as_format, checked_experts, hadamard_size, scheme_of
from kgen.formats.microscales import powers_of_two
from kgen.formats.plain import PlainWeight, code_dtype, in_groups, row_chunks, temporaries_within
from kgen.quant import reference
from kgen.quant.coding import checked_coding
from kgen.quant.validation import checked_shape
from kgen.weight import Weight

_TERNARY_THRESHOLD = 0.75  # of a row's mean magnitude: about the least error for normal weights
_SPARE = 0.4  # what quantizing a stack may hold beside its result, as a share of that
_TINY = torch.finfo(torch.float32).tiny


def quantize(weight: torch.Tensor, format: str | Format, **options: Any) -> Weight:
    """Quantizes a float [N, K] matrix, or [E, N, K] experts, on its own device."""
    chosen = as_format(format, **options)
    if isinstance(weight, torch.Tensor) and weight.dim() == 3:
        checked_experts("E of weight", len(weight), max(1, weight.shape[1]))
        result_bytes, unpacked_bytes = weight.numel() * chosen.bits / 8, weight[0].numel()
        with temporaries_within(_SPARE * result_bytes - unpacked_bytes):
            return Weight._from_experts(len(weight), lambda expert: quantize_plain(weight[expert], chosen))
    return Weight._from_plain(quantize_plain(weight, chosen))


def quantize_plain(weight: torch.Tensor, format: Format) -> PlainWeight:
    weight = checked_matrix("weight", weight, (*FLOATS, torch.float64), "N, K] or [E, N, K").detach()
    checked_shape("weight", weight)
    refuse_capture("quantize", weight.device)
    check_finite("weight", torch.stack(torch.aminmax(weight)).float())
    layer = _BY_SCHEME[format.scheme](weight, format)
    check_finite("the scales that weight needs", layer.scales)
    return layer


def _by_chunks(
    weight: torch.Tensor, format: Format, quantize_rows: Callable[[torch.Tensor], tuple[torch.Tensor, ...]]
) -> list[torch.Tensor]:
    """Joins what `quantize_rows` makes of float32 runs of rows: the codes, then anything else."""
    codes = torch.empty(weight.shape, dtype=code_dtype(format), device=weight.device)
    others = []
    for rows in row_chunks(*weight.shape):
        codes[rows], *rest = quantize_rows(weight[rows].float())
        others.append(rest)
    return [codes, *map(torch.cat, zip(*others, strict=True))]


def _rotated(weight: torch.Tensor, format: Format) -> PlainWeight:
    coding = checked_coding(format, weight.shape[1], weight.device)
    size = hadamard_size(format, weight.shape[1])

    def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return reference.quantize_rotated(
            rows, coding.permutation, coding.signs, coding.boundaries, size, eps=0
        )

    codes, norms = _by_chunks(weight, format, quantize_rows)
    return PlainWeight(format, codes, norms, coding=coding)


def _signed(weight: torch.Tensor, format: Format) -> PlainWeight:
    def ternary(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The least-squares scale, rather than the mean magnitude, keeps a ternary weight as it is.
        sizes = rows.abs()
        kept = sizes > _TERNARY_THRESHOLD * sizes.mean(1, keepdim=True)
        scales = (sizes * kept).sum(1, dtype=torch.float64) / kept.sum(1).clamp_min(1)
        return rows.sign() * kept, scales.float()

    def nearest(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        top = (1 << (format.bits - 1)) - 1
        scales = (rows.abs().amax(1) / top).clamp_min(_TINY)
        return (rows / scales[:, None]).round_(), scales

    codes, scales = _by_chunks(weight, format, ternary if format.bits == 2 else nearest)
    return PlainWeight(format, codes, scales)


def _grouped(weight: torch.Tensor, format: Format) -> PlainWeight:
    k, top = weight.shape[1], (1 << format.bits) - 1

    def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        groups = in_groups(rows, format.group_size or k)
        low, high = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)  # zero is always a level
        spans = 2 * torch.maximum(-low, high) if format.symmetric else high - low
        scales = (spans / top).clamp_min(_TINY)
        if format.scale_bits == 16:
            # Up, so that the span stays covered; to bfloat16's precision, which float16 holds as well.
            scales = ((scales.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
        zeros = torch.full_like(scales, (top + 1) // 2) if format.symmetric else (-low / scales).round()
        codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top)
        return codes.flatten(1)[:, :k], scales, zeros.to(torch.int16)

    codes, scales, zeros = _by_chunks(weight, format, quantize_rows)
    return PlainWeight(format, codes, scales, zeros)


def _nearest_levels(
    weight: torch.Tensor, format: Format, scale_for: Callable[[torch.Tensor], torch.Tensor], gain: float = 1.0
) -> PlainWeight:
    """`scale_for` turns a group's largest magnitude, after `gain` has multiplied it, into its scale."""
    k, levels = weight.shape[1], scheme_of(format).levels
    ascending = torch.tensor(sorted(set(levels)), dtype=torch.float32, device=weight.device)
    own_codes = ascending.new_tensor(
        [levels.index(level) for level in sorted(set(levels))], dtype=torch.uint8
    )

    def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        groups = in_groups(rows * gain, format.group_size)
        scales = scale_for(groups.abs().amax(-1))
        scaled = (groups / scales[..., None]).nan_to_num_(0.0, 0.0, 0.0).contiguous()  # a scale may be zero
        places = torch.bucketize(scaled, (ascending[1:] + ascending[:-1]) / 2, out_int32=True)
        return own_codes[places].flatten(1)[:, :k], scales

    codes, scales = _by_chunks(weight, format, quantize_rows)
    return PlainWeight(format, codes, scales)


def _table(weight: torch.Tensor, format: Format) -> PlainWeight:
    layer = _nearest_levels(weight, format, lambda largest: largest)
    return replace(layer, levels=layer.scales.new_tensor(scheme_of(format).levels))


def _mxfp4(weight: torch.Tensor, format: Format) -> PlainWeight:
    def scale_for(largest: torch.Tensor) -> torch.Tensor:
        # Up to 7 times the scale, clipping to 6 costs no more than rounding with twice the scale would.
        exponents = (largest.view(torch.int32) + (1 << 21) >> 23) - 2
        return powers_of_two(exponents.clamp(0, 252).to(torch.uint8))

    return _nearest_levels(weight, format, scale_for)


def _nvfp4(weight: torch.Tensor, format: Format) -> PlainWeight:
    largest = torch.stack(torch.aminmax(weight)).abs().amax().float()
    gain = (6 * 448 / largest).clamp_max(1 / _TINY)
    layer = _nearest_levels(
        weight, format, lambda largest: (largest / 6).to(torch.float8_e4m3fn).float(), gain.item()
    )
    return replace(layer, global_scale=gain.repeat(len(weight)))


def _e4m3(weight: torch.Tensor, format: Format) -> PlainWeight:
    if format.weight_scale == "block":
        codes, scales = _by_chunks(
            weight, format, lambda rows: reference.quantize_e4m3_blocks(rows, format.ue8m0)
        )
        return PlainWeight(format, codes, scales)
    if format.weight_scale == "row":
        k = weight.shape[1]
        codes, scales = _by_chunks(
            weight, format, lambda rows: reference.quantize_e4m3(rows, k, format.ue8m0)
        )
        return PlainWeight(format, codes, scales.flatten())
    scale = reference.e4m3_scales(
        torch.stack(torch.aminmax(weight)).abs().amax(0, keepdim=True), format.ue8m0
    )
    (codes,) = _by_chunks(weight, format, lambda rows: (reference.to_e4m3(rows, scale),))
    return PlainWeight(format, codes, scale)


_BY_SCHEME = {
    "w4a4": _rotated,
    **dict.fromkeys(("w2a8", "w4a8", "w8a8"), _signed),
    **dict.fromkeys(("w2a16", "w3a16", "w4a16", "w8a16"), _grouped),
    "fp8": _e4m3,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    **dict.fromkeys(("nf4", "fp4"), _table),
}
