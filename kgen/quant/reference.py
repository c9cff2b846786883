"""The product in plain PyTorch: what kernels are tested against, and what CPU tensors run.

It works on unpacked codes and calls no packer, so that a packing fault cannot cancel out. It accumulates in
float64, which holds every integer product exactly. Callers check the arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
    epilogue: Epilogue = IDENTITY,
) -> None:
    """Writes the rows that `offsets` gives to an expert. A row that names no token is one of zeros."""
    bounds = offsets.clamp(0, len(out)).tolist()
    for index, (first, end) in enumerate(pairwise(bounds)):
        if first < end:
            own = torch.arange(first, end, device=out.device) if rows is None else rows[first:end]
            own_bias = None if bias is None else bias[index]
            out[first:end] = linear(_picked(x, own), expert(index), own_bias, out.dtype, epilogue)


def rms_norm(
    x: torch.Tensor, gain: torch.Tensor, eps: float, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The sum is rounded to x's type, as the next layer will see it. The result is rounded once."""
    total = None if residual is None else x.detach() + residual.detach()
    wide = (x.detach() if total is None else total).double()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * gain.detach()).to(x.dtype), total


def moe(
    x: torch.Tensor | Activation,
    gate_up: Callable[[int], PlainWeight],
    down: Callable[[int], PlainWeight],
    count: int,
    experts: torch.Tensor,
    weights: torch.Tensor,
    epilogue: Epilogue,
    biases: Sequence[torch.Tensor | None],
) -> torch.Tensor:
    """Each of the two products is rounded to x's type. Their weighted sum is rounded once."""
    *leading, top_k = experts.shape
    choices, weights, n = experts.flatten(), weights.detach().flatten().double(), len(down(0).codes)
    y = weights.new_zeros((len(choices) // top_k, n))
    for expert in choices[(choices >= 0) & (choices < count)].unique().tolist():
        own = (choices == expert).nonzero()[:, 0]
        first_bias, second_bias = (None if bias is None else bias[expert] for bias in biases)
        gated = linear(_picked(_flat(x), own // top_k), gate_up(expert), first_bias, None, epilogue)
        y.index_add_(0, own // top_k, linear(gated, down(expert), second_bias) * weights[own, None])
    return y.to(x.dtype).view(*leading, n)


def _flat(x: torch.Tensor | Activation) -> torch.Tensor | Activation:
    if isinstance(x, torch.Tensor):
        return x.reshape(-1, x.shape[-1])
    values = x.values.reshape(-1, x.values.shape[-1])
    return Activation(values, x.scales.reshape(-1, *x.scales.shape[x.values.dim() - 1 :]), x.format, x.dtype)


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
