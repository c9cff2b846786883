"""Reads a block of experts: as kgen saves it, as quantized stacks, or with each expert's layers apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kgen.checkpoints import stacks
from kgen.checkpoints.reader import Loaded
from kgen.common.checks import FLOATS, checked_tensor
from kgen.errors import ArgumentError
from kgen.formats.format import as_format
from kgen.models import choice, float_experts
from kgen.models.expert_weights import gate_first, with_one_input_scale
from kgen.nn import WEIGHT_PREFIX, under
from kgen.quant.regrouping import regrouped
from kgen.weight import Weight

SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))

Tensors = Mapping[str, torch.Tensor]
# From a projection's name within the block, its tensors and its shape. None means that it is in floats.
Load = Callable[[str, Tensors, Sequence[int]], Loaded | None]
Read = tuple[Any, torch.Tensor | None]  # a Weight or floats, and any bias


def read(block: Any, tensors: Tensors, load: Load) -> tuple[list[Any], list[Any]]:
    """Its stacks as kgen holds them, all quantized or all floats, and their biases."""
    if f"down.{WEIGHT_PREFIX}header" in tensors:
        found = _saved(block, tensors, load)
    elif any(key.partition(".")[0].isdecimal() for key in tensors):
        found = _apart(block, tensors, load)
    else:
        found = _stacked(block, tensors, load)
    _check_alike(found)
    return [stack for stack, _ in found], [bias for _, bias in found]


def _saved(block: Any, tensors: Tensors, load: Load) -> list[Read]:
    shapes = dict(zip(float_experts.stacks(block), choice.held_shapes(block)))
    if strays := [key for key in tensors if key.partition(".")[0] not in shapes]:
        raise ArgumentError(f"it has no place for {strays[:3]}")
    return [_read(block, part, under(f"{part}.", tensors), shape, load) for part, shape in shapes.items()]


def _apart(block: Any, tensors: Tensors, load: Load) -> list[Read]:
    (count, _, k), (_, n, inner) = choice.held_shapes(block)
    gate, up, down = own = max(SPELLINGS, key=lambda names: len(under(f"0.{names[2]}.", tensors)))
    respelled = {other: part for names in SPELLINGS for other, part in zip(names, own)}
    first = [gate, up] if "gate_up" in float_experts.stacks(block) else [up]
    layers: dict[str, dict[str, torch.Tensor]] = {
        f"{expert}.{part}": {} for expert in range(count) for part in (*first, down)
    }
    for key, tensor in tensors.items():
        expert, part, leaf = (*key.split(".", 2), "", "")[:3]
        if leaf == "input_scale":  # w4afp8's go by DeepSeek's names, whatever the weights are called
            part = respelled.get(part, part)
        if (layer := layers.get(f"{expert}.{part}")) is None or leaf in layer:
            raise ArgumentError(f"it has no place for {key}")
        layer[leaf] = tensor
    return [
        _joined(block, [{f"{e}.{p}": layers[f"{e}.{p}"] for p in parts} for e in range(count)], shape, load)
        for parts, shape in ((first, (inner, k)), ([down], (n, inner)))
    ]


def _stacked(block: Any, tensors: Tensors, load: Load) -> list[Read]:
    shapes = dict(zip(float_experts.stacks(block).values(), choice.held_shapes(block)))
    if strays := [key for key in tensors if not key.startswith(tuple(shapes))]:
        raise ArgumentError(f"it has no place for {strays[:3]}")
    if gaps := [leaf for leaf in shapes if leaf not in tensors and f"{leaf}_blocks" not in tensors]:
        raise ArgumentError(f"the files must hold {gaps[0]}; got {choice.some(list(tensors))}")
    # Codes may be packed along K, so only N shows which way round they lie.
    straight, turned = (
        all(
            leaf in tensors and tensors[leaf].shape[axis : axis + 1] == (n,)
            for leaf, (_, n, _) in shapes.items()
        )
        for axis in (1, 2)
    )
    transposed = turned and (not straight or float_experts.is_transposed(block))
    found = []
    for leaf, (count, *shape) in shapes.items():
        own = {stacks.layers_name(suffix): tensor for suffix, tensor in under(leaf, tensors).items()}
        layers = stacks.by_expert(leaf, own, count, transposed)
        experts = [{f"{e}.{leaf}": layer} for e, layer in enumerate(layers)]
        found.append(_joined(block, experts, shape, load, float_experts.is_interleaved(block, leaf)))
    return found


def _joined(
    block: Any,
    experts: Sequence[Mapping[str, Any]],
    shape: Sequence[int],
    load: Load,
    interleaved: bool = False,
) -> Read:
    """One stack, from the tensors of the layers that make up each expert's rows."""
    layers = {name: tensors for expert in experts for name, tensors in expert.items()}
    found = [_read(block, name, tensors, shape, load) for name, tensors in layers.items()]
    if interleaved:
        found = [(gate_first(matrix), None if bias is None else gate_first(bias)) for matrix, bias in found]
    _check_alike(found)
    width = len(experts[0])

    def stack(library: Any, parts: Sequence[Any]) -> Any:
        runs = [parts[start : start + width] for start in range(0, len(parts), width)]
        return library.stack([library.cat(run) if width > 1 else run[0] for run in runs])

    matrices, biases = zip(*found)
    whole = (
        stack(Weight, with_one_input_scale(_in_one_group_size(matrices)))
        if isinstance(matrices[0], Weight)
        else stack(torch, matrices)
    )
    return whole, stack(torch, biases) if float_experts.has_biases(block) else None


def _in_one_group_size(weights: Sequence[Weight]) -> Sequence[Weight]:
    """A wider group repeats its scales, which changes no value."""
    sizes = {w.format.options.get("group_size") for w in weights}
    if len(sizes) == 1 or len({w.format.scheme for w in weights}) > 1:
        return weights
    least = min(filter(None, sizes))

    def narrowed(w: Weight) -> Weight:
        plain, (_, k) = w._plain(), w.shape
        in_order = torch.arange(k, device=w.device) // (w.format.group_size or k)
        groups = plain.tensors.get("g_idx", in_order)
        return Weight._from_plain(regrouped(plain.replaced(as_format(w.format, group_size=least)), groups))

    return [w if w.format.group_size == least else narrowed(w) for w in weights]


def _check_alike(found: Sequence[Read]) -> None:
    if len({isinstance(matrix, Weight) for matrix, _ in found}) > 1:
        raise ArgumentError("its experts must all be quantized, or none; got some of each")


def _read(block: Any, name: str, tensors: Tensors, shape: Sequence[int], load: Load) -> Read:
    if not tensors:
        raise ArgumentError(f"the files must hold {name}; got no such tensors")
    loaded = load(name, tensors, shape)
    bias, wanted = loaded.bias if loaded else tensors.get("bias"), float_experts.has_biases(block)
    if (bias is not None and not wanted and bias.any()) or (loaded and loaded.norm):
        raise ArgumentError(f"{name} has a bias or a norm, for which the model has no place")
    bias = checked_tensor(f"{name}.bias", bias, FLOATS, shape[:-1]) if wanted else None
    if loaded:
        return loaded.weight, bias
    if extra := sorted(tensors.keys() - {"weight", "bias"}):
        raise ArgumentError(f"{name} has no place for {extra}")
    return checked_tensor(f"{name}.weight", tensors.get("weight"), FLOATS, shape), bias
