"""moe, and its operator."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from kgen.activation import Activation
from kgen.common.checks import FLOATS, described_tensor
from kgen.kernels.epilogues import gated
from kgen.ops import operators
from kgen.ops.operators import tokens_from, weight_arguments, weight_from
from kgen.runtime import moe as layer
from kgen.weight import Weight, operands

Tensor = torch.Tensor


def moe(
    x: Tensor | Activation,
    gate_up: Weight,
    down: Weight,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    biases: tuple[Tensor | None, Tensor | None] | None = None,
    batch_invariant: bool | None = None,
) -> Tensor:
    """A mixture-of-experts layer: each token's sum of `weights[i] * down[e](gated(gate_up[e](x)))`.

    `gate_up` is [E, 2 I, K] with the gate's rows first, `down` is [E, N, I], and `biases` are [E, 2 I] and
    [E, N]. `experts`, of int32 or int64, and `weights` are [..., top_k]. An expert outside 0..E-1 adds
    nothing. The host reads neither, so a captured graph replays with new routing. `batch_invariant` is as for
    `linear`: a token's bits then do not depend on the others' routing either.
    """
    epilogue, pair = gated(activation), layer.pair_of(biases)
    if not (is_compiling() or operators.wants_gradient(x, weights, *pair)):
        return layer.moe(x, gate_up, down, experts, weights, epilogue, pair, batch_invariant)
    layer.check_stacks(gate_up, down)
    y: Tensor = torch.ops.kgen.moe(
        *operators.token_arguments(x, gate_up),
        *weight_arguments(gate_up),
        *weight_arguments(down),
        described_tensor("experts", experts, layer.CHOICE_TYPES),
        described_tensor("weights", weights, FLOATS),
        activation,
        *[None if bias is None else described_tensor("biases", bias, FLOATS) for bias in pair],
        *operators.mode_arguments(batch_invariant),
    )
    return y


def _run(x: Tensor, x_scales: Tensor | None, dtype: torch.dtype, *others: Any) -> Tensor:
    gate_up, down = weight_from(*others[:2]), weight_from(*others[2:4])
    experts, weights, activation, *biases = others[4:9]
    batch_invariant = others[9] if others[9:] else None  # PyTorch leaves out an argument that has its default
    tokens = tokens_from(x, x_scales, dtype, gate_up)
    return layer.moe(tokens, gate_up, down, experts, weights, gated(activation), biases, batch_invariant)


def _shape(x: Tensor, x_scales: Tensor | None, dtype: torch.dtype, *others: Any) -> Tensor:
    _, _, _, down, *_ = others
    return x.new_empty((*x.shape[:-1], operands.described(down).n), dtype=dtype)


operators.define(
    f"moe({operators.TOKENS}, Tensor[] gate_up_storage, str gate_up, Tensor[] down_storage, str down, "
    "Tensor experts, Tensor weights, str activation, Tensor? gate_up_bias, Tensor? down_bias, "
    f"{operators.MODE}) -> Tensor",
    _run,
    _shape,
)
