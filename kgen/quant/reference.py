"""The product in plain PyTorch: what kernels are tested against, and what CPU tensors run.

It works on unpacked codes and calls no packer, so that a packing fault cannot cancel out. It accumulates in
float64, which holds every integer product exactly. Callers check the arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch

from kgen.activation import Activation
from kgen.common.tensors import row_chunks
from kgen.formats import weight_format
from kgen.kernels.epilogues import IDENTITY, Epilogue
from kgen.quant.plain import PlainWeight


def quantize_activation(x: torch.Tensor, plain: PlainWeight) -> Activation:
    values, scales = plain.weights.activations.quantize(x, plain.tensors)
    return Activation(values.contiguous(), scales.contiguous(), plain.format, x.dtype)


def linear(
    x: torch.Tensor | Activation,
    plain: PlainWeight,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue = IDENTITY,
) -> torch.Tensor:
    (n, k), weights, tensors = plain.codes.shape, plain.weights, plain.tensors
    if isinstance(x, torch.Tensor) and weights.activations.quantized:
        x = quantize_activation(x, plain)
    if isinstance(x, Activation):
        tokens, token_scales = weight_format(x.format).activations.operands(x.values, x.scales, tensors)
    else:
        tokens, token_scales = weights.activations.operands(x, None, tensors)
    y = tokens.new_empty((*tokens.shape[:-1], n), dtype=torch.float32)
    for rows in row_chunks(n, max(k, tokens.numel() // k)):
        # Adding zero turns a float accumulator's -0 into the 0 that an integer one gives.
        products = (tokens @ weights.operands(tensors, rows).T + 0.0).float()
        y[..., rows] = weights.scaled(products, token_scales, tensors, rows).detach()
    return epilogue.reference(y if bias is None else y.add_(bias.detach())).to(out_dtype or x.dtype)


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


def dequantize(plain: PlainWeight) -> torch.Tensor:
    weight = plain.codes.new_empty(plain.codes.shape, dtype=torch.float32)
    for rows in row_chunks(*weight.shape):
        weight[rows] = plain.weights.dequantize(plain.tensors, rows)
    return weight
