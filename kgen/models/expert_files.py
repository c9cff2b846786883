"""Reads a block of experts from files that store each expert's projections as layers of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kgen.checkpoints.reader import Loaded
from kgen.common.checks import FLOATS, checked_tensor
from kgen.errors import ArgumentError
from kgen.nn import under
from kgen.weight import Weight

_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # the second is Mixtral's

Tensors = Mapping[str, torch.Tensor]
# From a projection's name within the block, its tensors and its (N, K). None means that it is in floats.
Load = Callable[[str, Tensors, Sequence[int]], Loaded | None]


def joined(module: Any, tensors: Tensors, load: Load) -> list[Weight] | list[torch.Tensor]:
    """Gate with up, and then down, for every expert: all quantized, or all floats."""
    experts, hidden, inner = module.down_proj.shape
    parts = next((names for names in _SPELLINGS if under(f"0.{names[0]}.", tensors)), _SPELLINGS[0])
    shapes = dict(zip(parts, ((inner, hidden), (inner, hidden), (hidden, inner))))
    layers: dict[str, dict[str, torch.Tensor]] = {f"{e}.{part}": {} for e in range(experts) for part in parts}
    for key, tensor in tensors.items():
        expert, part, leaf = (*key.split(".", 2), "", "")[:3]
        if f"{expert}.{part}" not in layers:
            raise ArgumentError(f"it has no place for {key}")
        layers[f"{expert}.{part}"][leaf] = tensor
    read: list[Any] = [_read(name, own, shapes[name.split(".")[1]], load) for name, own in layers.items()]
    if len({type(each) for each in read}) > 1:
        raise ArgumentError("its experts must all be quantized, or none; got some of each")
    library: Any = Weight if isinstance(read[0], Weight) else torch
    gate_up = [library.cat(pair) for pair in zip(read[0::3], read[1::3])]
    return [library.stack(gate_up), library.stack(read[2::3])]


def _read(name: str, tensors: Tensors, shape: Sequence[int], load: Load) -> Weight | torch.Tensor:
    if not tensors:
        raise ArgumentError(f"the files must hold {name}; got no such tensors")
    loaded = load(name, tensors, shape)
    bias = loaded.bias if loaded else tensors.get("bias")
    if (bias is not None and bias.any()) or (loaded and loaded.norm):
        raise ArgumentError(f"{name} has a bias or a norm, for which the model has no place")
    if loaded:
        return loaded.weight
    if extra := sorted(tensors.keys() - {"weight", "bias"}):
        raise ArgumentError(f"{name} has no place for {extra}")
    return checked_tensor(f"{name}.weight", tensors.get("weight"), FLOATS, shape)
