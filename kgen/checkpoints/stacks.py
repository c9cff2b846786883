"""Files that hold all of a block's experts in one tensor, as `down_proj`, `down_proj_scale_inv` and so on."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from kgen.errors import ArgumentError

_UNCHANGED = ("bias", "blocks", "scales", "input_scale", "activation_scale")


def layers_name(suffix: str) -> str:
    """What a single layer calls the tensor whose name is the stack's with this suffix."""
    return suffix[1:] if suffix[1:] in _UNCHANGED or suffix.startswith("_weight") else f"weight{suffix}"


def by_expert(
    stack: str, tensors: Mapping[str, torch.Tensor], count: int, transposed: bool
) -> list[dict[str, torch.Tensor]]:
    """Each expert's, as a layer would hold them. A tensor with no axes serves them all."""
    layers: list[dict[str, torch.Tensor]] = [{} for _ in range(count)]
    for name, tensor in tensors.items():
        tensor = tensor if tensor.dim() else tensor.expand(count)
        if len(tensor) != count:
            raise ArgumentError(f"{name} of {stack} must have {count} experts; got {list(tensor.shape)}")
        for layer, own in zip(layers, tensor.mT if transposed and tensor.dim() == 3 else tensor):
            layer[name] = own
    return layers
