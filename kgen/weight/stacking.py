"""The tensors of a stack of experts: what each expert has of its own gains a first dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from kgen.errors import ArgumentError

OWN = ("codes", "scales", "zeros", "groups", "global_scale")  # in the packed and in the saved form
_MEANINGS = {"columns": "act-order (g_idx)", "input_scale": "static input scale"}

Tensors = Mapping[str, torch.Tensor]


class Stack:
    """Fresh tensors, filled an expert at a time."""

    def __init__(self, count: int) -> None:
        self._count, self._added = count, 0
        self.tensors: dict[str, torch.Tensor] = {}

    def add(self, own: Tensors) -> None:
        """All the experts take one prepared input, so whatever is not their own must be equal."""
        index, held = self._added, self.tensors
        if index == 0:
            for name, tensor in own.items():
                held[name] = tensor.new_empty((self._count, *tensor.shape)) if name in OWN else tensor.clone()
        for name in sorted((own.keys() | held.keys()) - set(OWN)):
            if name not in own or name not in held or not torch.equal(own[name], held[name]):
                meaning = _MEANINGS.get(name, name)
                raise ArgumentError(f"expert {index} must have the same {meaning} as expert 0; got another")
        for name in own.keys() & set(OWN):
            held[name][index] = own[name]
        self._added += 1


def stacked(experts: Sequence[Tensors]) -> dict[str, torch.Tensor]:
    stack = Stack(len(experts))
    for own in experts:
        stack.add(own)
    return stack.tensors


def of_expert(tensors: Tensors, index: int) -> dict[str, torch.Tensor]:
    return {name: tensor[index] if name in OWN else tensor for name, tensor in tensors.items()}
