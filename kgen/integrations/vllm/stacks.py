"""Stacks of experts that vLLM's loaders would pass over or cut, and that kgen therefore takes whole.

Those are the stacks that kgen saves, and gpt-oss's, which come with biases and with the gate's rows
alternating with the up projection's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from kgen.checkpoints.stacks import by_expert
from kgen.common.checks import FLOATS, checked_tensor
from kgen.errors import ArgumentError, naming_layer
from kgen.integrations.vllm.checkpoint import SAVED_HEADER, Checkpoint, Matrix, Stack, parameter_name
from kgen.integrations.vllm.inbox import Inbox, Slot, Tensors
from kgen.models.expert_weights import gate_first
from kgen.weight import Weight

INTERLEAVED = "swigluoai"  # vLLM's name for gpt-oss's activation, which also says how its stacks lie
_OWNER = "routed_experts."  # of the parameters, within vLLM's block


def whole_stacks(checkpoint: Checkpoint, layer: Any, prefix: str) -> dict[str, Stack]:
    stacks = checkpoint.stacks_under(prefix)
    wanted = checkpoint.is_saved or layer.activation.value == INTERLEAVED
    return stacks if wanted and stacks.keys() == {"gate_up", "down"} else {}


def inbox_for(
    checkpoint: Checkpoint, layer: Any, stacks: Mapping[str, Stack], deliver: Callable[[str, Tensors], None]
) -> Inbox:
    inbox = Inbox(deliver, {frozenset(stack.keys) for stack in stacks.values()}, len(stacks))
    for part, stack in stacks.items():
        inbox.add_slots(layer, f"{part}_", partial(_loader, inbox, part))
        # gpt-oss's own loader asks no layer, but passes on a tensor that has a parameter's full name.
        for leaf, key in stack.keys.items() if layer.activation.value == INTERLEAVED else ():
            checkpoint.send(key, f"{stack.name.rpartition('.')[0]}.{_OWNER}{part}_{parameter_name(leaf)}")
    layer.load_weights = partial(_load_weights, layer)
    return inbox


def _loader(inbox: Inbox, part: str, leaf: str) -> Callable[..., None]:
    def weight_loader(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
        inbox.put(param, part, 1, leaf, loaded_weight)

    return weight_loader


def _load_weights(layer: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
    for name, tensor in weights:
        slot = getattr(layer, slot_name := name.removeprefix(_OWNER).replace(".", "_", 1), None)
        if not isinstance(slot, Slot):
            raise ArgumentError(f"layer {layer.layer_name}: it has no place for {name}")
        slot.weight_loader(slot, tensor)
        yield slot_name


def read(
    checkpoint: Checkpoint, stack: Stack, tensors: Tensors, shape: tuple[int, int, int], wanted: Iterable[int]
) -> Iterator[tuple[int, Matrix, torch.Tensor | None]]:
    """Each of the wanted experts, with its matrix and any bias. The gate's rows come first."""
    with naming_layer(stack.name):
        biases = checked_tensor("bias", tensors.pop("bias"), FLOATS, shape[:2]) if "bias" in tensors else None
        transposed = "weight" in tensors  # as the model's floats are, and unlike its `blocks`
        layers = [] if SAVED_HEADER in tensors else by_expert(stack.name, tensors, shape[0], transposed)
    saved: Any = None if layers else checkpoint.read(stack.name, tensors, shape)
    for expert in wanted:
        bias = None if biases is None else biases[expert]
        if saved:
            yield expert, Weight._from_plain(saved._plain(expert)), bias
            continue
        matrix = checkpoint.read(stack.name, layers[expert], shape[1:])
        if stack.name.endswith("gate_up_proj"):
            matrix, bias = gate_first(matrix), None if bias is None else gate_first(bias)
        yield expert, matrix, bias
