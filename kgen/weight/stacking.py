"""The tensors of a stack of experts: what each expert has of its own gains a first dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from kgen.errors import ArgumentError
from kgen.formats import WeightFormat
from kgen.weight.storage import meaning_of

Tensors = Mapping[str, torch.Tensor]


class Stack:
    """Fresh tensors, filled an expert at a time."""

    def __init__(self, weights: WeightFormat, count: int) -> None:
        self._own_names, self._count, self._added = weights.own_names, count, 0
        self.tensors: dict[str, torch.Tensor] = {}

    def add(self, own: Tensors) -> None:
        """All the experts take one prepared input, so whatever is not their own must be equal."""
        index, held = self._added, self.tensors
        if index == 0:
            for name, tensor in own.items():
                stacked = name in self._own_names
                held[name] = tensor.new_empty((self._count, *tensor.shape)) if stacked else tensor.clone()
        for name in sorted((own.keys() | held.keys()) - self._own_names):
            if name not in own or name not in held or not torch.equal(own[name], held[name]):
                meaning = meaning_of(name)
                raise ArgumentError(f"expert {index} must have the same {meaning} as expert 0; got another")
        for name in own.keys() & self._own_names:
            held[name][index] = own[name]
        self._added += 1


def stacked(weights: WeightFormat, experts: Sequence[Tensors]) -> dict[str, torch.Tensor]:
    stack = Stack(weights, len(experts))
    for own in experts:
        stack.add(own)
    return stack.tensors


def of_expert(weights: WeightFormat, tensors: Tensors, index: int) -> dict[str, torch.Tensor]:
    return {name: tensor[index] if name in weights.own_names else tensor for name, tensor in tensors.items()}
