"""Checks and launches a whole mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_tensor
from kgen.common.sizes import MAX_M, float_name
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.jit.driver import Gpu
from kgen.jit.program import Launch
from kgen.kernels.combine import CombineSpec
from kgen.kernels.epilogues import IDENTITY, Epilogue
from kgen.kernels.params import STRIDED
from kgen.kernels.routing import sorts
from kgen.quant import reference
from kgen.runtime.arguments import STRIDED_TYPE_OF
from kgen.runtime.binding import ExpertBinding, Rows, bound
from kgen.runtime.usage import loaded_kernel
from kgen.weight import Weight

Tensor = torch.Tensor
Biases = Sequence[Tensor | None]

CHOICE_TYPES = (torch.int32, torch.int64)


def check_stacks(gate_up: Weight, down: Weight) -> None:
    for name, w in (("gate_up", gate_up), ("down", down)):
        if not isinstance(w, Weight):
            raise ArgumentTypeError(f"{name} must be a kgen.Weight; got {type(w).__name__}")
        if not w._experts:
            raise ArgumentError(f"{name} must have shape [E, N, K]; got {list(w.shape)}")
    if (gate_up._experts, gate_up._n) != (down._experts, 2 * down._k):
        raise ArgumentError(
            "gate_up and down must have shapes [E, 2 I, K] and [E, N, I]; "
            f"got {list(gate_up.shape)} and {list(down.shape)}"
        )
    if down._device != gate_up._device:
        raise ArgumentError(f"down must be on {gate_up._device}, with gate_up; got {down._device}")


def pair_of(biases: object) -> Biases:
    if biases is None:
        return None, None
    if not isinstance(biases, (tuple, list)) or len(biases) != 2:
        raise ArgumentTypeError(f"biases must be a pair, gate_up's and down's; got {type(biases).__name__}")
    return biases


def moe(
    x: Tensor | Activation,
    gate_up: Weight,
    down: Weight,
    experts: Tensor,
    weights: Tensor,
    epilogue: Epilogue,
    biases: Biases,
    batch_invariant: bool | None,
) -> Tensor:
    check_stacks(gate_up, down)
    first = cast(ExpertBinding, bound(gate_up, epilogue, batch_invariant))
    second = cast(ExpertBinding, bound(down, IDENTITY, batch_invariant))
    values, scales, dtype = first.checked_tokens(x, gate_up)
    device, leading, count = gate_up._device, values.shape[:-1], down._experts
    if dtype is torch.float32 and "f32" not in down._weights.activations.float_types:
        raise ArgumentTypeError(f"x must be bfloat16 or float16 for down's {down._format}; got {dtype}")
    experts = checked_tensor("experts", experts, CHOICE_TYPES, None, device)
    if not experts.dim() or experts.shape[:-1] != leading:
        wanted = ", ".join([*map(str, leading), "top_k"])
        raise ArgumentError(f"experts must have shape [{wanted}]; got {list(experts.shape)}")
    weights = checked_tensor("weights", weights, FLOATS, experts.shape, device)
    if (choices := experts.numel()) > MAX_M:
        raise ArgumentError(f"experts must hold at most {MAX_M} choices; got {choices}")
    first_bias, second_bias = (
        None if bias is None else checked_tensor(name, bias, FLOATS, (count, w._n), device)
        for name, bias, w in zip(("biases[0]", "biases[1]"), biases, (gate_up, down))
    )
    if not choices:
        return values.new_zeros((*leading, down._n), dtype=dtype)
    if (gpu := first.gpu) is None:
        tokens, stacks = values if scales is None else x, (gate_up._plain, down._plain)
        return reference.moe(tokens, *stacks, count, experts, weights, epilogue, (first_bias, second_bias))

    top_k = experts.shape[-1]
    ordered = sorts(count, choices // top_k, top_k) or first.needs_sorting or second.needs_sorting
    rows = Rows(choices, sorted=True) if ordered else Rows(choices, "choices", picked=False)
    gate = first.loaded_run(gpu, values.shape, values.dtype, dtype, scales is None, rows)
    project = second.loaded_run(gpu, (choices, down._k), dtype, dtype, True, None if ordered else rows)
    _combiner(gpu, down._n, dtype)  # so that a kernel which cannot be had stops the call before any launch

    routes = experts = experts.contiguous()
    places, given = 0, None
    if ordered:  # the offsets, and then each choice's row
        routes = experts.new_empty(count + 1 + choices, dtype=torch.int32)
        places = routes.data_ptr() + 4 * (count + 1)
        given = {"routing": (experts.data_ptr(), routes.data_ptr(), places, experts.itemsize == 8)}
    products = project(gate(values, scales, first_bias, None, routes, given), None, second_bias, None, routes)
    return combined(gpu, products, places, experts, weights.contiguous(), count)


def combined(gpu: Gpu, products: Tensor, places: int, experts: Tensor, weights: Tensor, count: int) -> Tensor:
    """`places` is the address of each choice's row, or 0 if the products are in the choices' order."""
    *leading, top_k = experts.shape
    n, wide = products.shape[1], experts.itemsize == 8
    y, (launch, spans) = products.new_empty(*leading, n), _combiner(gpu, n, products.dtype)
    factors = STRIDED.pack(weights.data_ptr(), weights.itemsize, 0, STRIDED_TYPE_OF[weights.dtype], 0)
    sources = products.data_ptr(), places, experts.data_ptr(), factors
    launch(
        experts.numel() // top_k, spans, CombineSpec.params.pack(*sources, y.data_ptr(), count, top_k, wide)
    )
    return y


@lru_cache(maxsize=1024)
def _combiner(gpu: Gpu, n: int, dtype: torch.dtype) -> tuple[Launch, int]:
    spec = CombineSpec(gpu.arch, n, float_name("x", dtype))
    return loaded_kernel(gpu, spec), spec.spans
