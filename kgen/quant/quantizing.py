"""Float weights to codes and scales, by each format's own rule, with no calibration data."""

from __future__ import annotations

import torch

from kgen.common.checks import FLOATS, checked_matrix, refuse_capture
from kgen.common.tensors import check_finite, largest_magnitude, row_chunks
from kgen.formats import Format, weight_format
from kgen.quant.plain import PlainWeight
from kgen.quant.validation import checked_shape


def quantize_plain(weight: torch.Tensor, format: Format) -> PlainWeight:
    weight = checked_matrix("weight", weight, (*FLOATS, torch.float64), "N, K] or [E, N, K").detach()
    n, k = checked_shape("weight", weight)
    refuse_capture("quantize", weight.device)
    check_finite("weight", largest_magnitude(weight))
    weights = weight_format(format)
    shared, chunks = weights.shared_tensors(weight), []
    codes = weight.new_empty((n, k), dtype=getattr(torch, weights.code_dtype))
    for rows in row_chunks(n, k):
        chunks.append(weights.quantize(weight[rows].float(), shared))
        codes[rows] = chunks[-1].pop("codes")
    parts = shared | {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
    check_finite("the scales that weight needs", parts["scales"])
    return PlainWeight(weights, codes, **parts)
