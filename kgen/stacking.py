"""The tensors of a stack of experts: what each expert has of its own gains a first dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from kgen.errors import ArgumentError

OWN = ("codes", "scales", "zeros", "groups", "global_scale")  # in the packed and in the saved form
_MEANINGS = {"columns": "act-order (g_idx)", "input_scale": "static input scale"}

Tensors = Mapping[str, torch.Tensor]


def stacked(experts: Sequence[Tensors]) -> dict[str, torch.Tensor]:
    """Fresh tensors. All the experts take one prepared input, so whatever is not their own must be equal."""
    first = experts[0]
    for index, own in enumerate(experts):
        for name in sorted((own.keys() | first.keys()) - set(OWN)):
            if name not in own or name not in first or not torch.equal(own[name], first[name]):
                meaning = _MEANINGS.get(name, name)
                raise ArgumentError(f"expert {index} must have the same {meaning} as expert 0; got another")
    return {
        name: torch.stack([own[name] for own in experts]) if name in OWN else tensor.clone()
        for name, tensor in first.items()
    }


def of_expert(tensors: Tensors, index: int) -> dict[str, torch.Tensor]:
    return {name: tensor[index] if name in OWN else tensor for name, tensor in tensors.items()}
