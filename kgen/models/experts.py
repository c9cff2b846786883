"""transformers' mixture-of-experts block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from kgen.models.gates import activation_of
from kgen.models.hooks import is_watched
from kgen.nn import Linear, _Product, autocast
from kgen.ops.moe import moe
from kgen.ops.products import grouped_linear
from kgen.weight import Weight


def is_float_experts(module: Any) -> bool:
    """transformers' usual kind: gated, with gate and up joined as [E, 2 I, H], and no biases."""
    usual = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}
    gating = getattr(getattr(module, "_apply_gate", None), "__name__", None)
    return (
        gating == "_default_apply_gate"
        and all(getattr(module, name, None) is value for name, value in usual.items())
        and [name for name, _ in module.named_parameters()] == ["gate_up_proj", "down_proj"]
    )


class _GroupedLinear(Linear):
    _axes: ClassVar = ("E", "N", "K")

    def forward(  # type: ignore[override]
        self, x: torch.Tensor, offsets: torch.Tensor, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        return grouped_linear(autocast(x), self.weight, offsets, rows=rows)


class Experts(torch.nn.Module):
    """Nothing here waits for the host, so a captured graph replays with new routing."""

    # Not "gate_up_proj": transformers would try to split what it saves under that name.
    PARTS = {"gate_up": "gate_up_proj", "down": "down_proj"}

    def __init__(self, gate_up: Weight, down: Weight, act_fn: Any) -> None:
        super().__init__()
        self.gate_up, self.down, self.act_fn = _GroupedLinear(gate_up), _GroupedLinear(down), act_fn
        self.num_experts = down.shape[0]
        self._known = act_fn, activation_of(act_fn)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._known = self.act_fn, activation_of(self.act_fn)

    def _activation(self) -> str | None:
        """That of `kgen.moe`, if one call of it can stand for the children's."""
        function, name = self._known
        children = [child for child in self._modules.values() if child is not None]
        plain = type(self.gate_up) is type(self.down) is _GroupedLinear and self.act_fn is function
        return name if plain and not any([is_watched(child) for child in children]) else None

    def _products(self, dtypes: Sequence[torch.dtype]) -> list[_Product]:
        return [each._replace(activation=self._known[1]) for each in self.gate_up._products(dtypes)]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if activation := self._activation():
            stacks = self.gate_up.weight, self.down.weight
            y = moe(autocast(hidden_states), *stacks, top_k_index, top_k_weights, activation=activation)
            return y.to(hidden_states.dtype)
        tokens, top_k = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        firsts = torch.arange(self.num_experts + 1, device=experts.device)
        offsets = torch.searchsorted(experts, firsts, out_int32=True)
        gate, up = self.gate_up(hidden_states, offsets, (order // top_k).int()).chunk(2, dim=-1)
        y = self.down(self.act_fn(gate) * up, offsets)
        by_token = torch.empty_like(y).index_copy_(0, order, y).view(tokens, top_k, y.shape[-1])
        weighted = by_token.float() * top_k_weights[..., None]
        elsewhere = (top_k_index < 0) | (
            top_k_index >= self.num_experts
        )  # as another rank's expert is marked
        return weighted.masked_fill(elsewhere[..., None], 0).sum(1).to(hidden_states.dtype)
