"""Replaces a model's float linear layers with quantized ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from kgen.checkpoints.settings import NameList
from kgen.errors import ArgumentError, ArgumentTypeError, naming_layer
from kgen.formats import Format
from kgen.formats.format import as_format
from kgen.models import hooks
from kgen.models.experts import Experts, is_float_experts
from kgen.models.float32 import kept_in_float32
from kgen.models.fusion import join_siblings
from kgen.models.gates import fuse_gates
from kgen.models.norms import fuse_norms
from kgen.models.saving import mark_saves
from kgen.nn import Linear
from kgen.ops.quantize import quantize
from kgen.weight import Weight
from kgen.weight.storage import checked_device

Model = TypeVar("Model", bound=torch.nn.Module)

SAVED_CONFIG = {"quant_method": "kgen", "version": 1}  # the quantization_config of a model that kgen holds


def quantize_model(
    model: Model,
    format: str | Format,
    *,
    skip: str | Iterable[str] = (),
    head: bool = False,
    fuse: bool = True,
    device: torch.device | str | int | None = None,
    progress: bool = True,
    **options: Any,
) -> Model:
    """Swaps the model's linear layers and experts for kgen's, one at a time and in place, and returns it.

    `skip` holds names or glob patterns of modules to leave alone, with all that is in them. A language
    model's output layer stays too, unless `head` is set. `fuse` gives one launch to q, k and v, to an MLP's
    gate and up with their activation, and to each RMSNorm. With `device`, each layer is quantized there, and
    the rest of the model follows.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    format = as_format(format, **options)
    target = None if device is None else checked_device(device)
    chosen = chosen_layers(model, skip, head)
    for name, *_ in chosen:
        if found := hooks.attachment(model.get_submodule(name)):
            raise ArgumentError(
                f"layer {name}: it has {found}, which a quantized layer would lose: "
                "remove that until the model is quantized, or name the layer in skip="
            )
    for names in tqdm(chosen, desc=f"quantizing to {format.scheme}", unit="layer", disable=not progress):
        layer = quantized(names[0], model.get_submodule(names[0]), format, target)
        for hook in hooks.recorders(model.get_submodule(names[0])):
            layer.register_forward_hook(hook)
        for name in names:
            install(model, name, layer)
        mark_as_quantized(model)  # as soon as it is true, since the next layer may be refused
    if fuse:
        fuse_layers(model)
    return model if target is None else model.to(target)


def fuse_layers(model: torch.nn.Module) -> None:
    join_siblings(model)
    fuse_gates(model)
    fuse_norms(model)


def is_float_linear(module: torch.nn.Module) -> bool:
    """A subclass with a forward of its own does more than multiply, and MultiheadAttention reads weights."""
    if isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False
    return type(module).forward is torch.nn.Linear.forward or _is_transposed(module)


def is_quantizable(module: torch.nn.Module) -> bool:
    return is_float_linear(module) or is_float_experts(module)


def float_matrix(module: Any) -> torch.Tensor:
    """[N, K], of a module that `is_float_linear`."""
    return module.weight.T if _is_transposed(module) else module.weight


def mark_as_quantized(model: Any) -> None:
    """Tells `kgen.from_pretrained` how to read what a transformers model's `save_pretrained` writes."""
    if hasattr(model, "save_pretrained"):
        known = getattr(model.config, "quantization_config", None)
        if not (isinstance(known, dict) and known.get("quant_method") == "kgen"):
            model.config.quantization_config = dict(SAVED_CONFIG)
        mark_saves(model)


def _is_transposed(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")  # GPT-2's linear layer


def chosen_layers(model: torch.nn.Module, skip: str | Iterable[str], head: bool) -> list[list[str]]:
    """The names of each layer to swap: several, where the model uses one layer in several places."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    modules = [(name, module) for name, module in model.named_modules(remove_duplicate=False) if name]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"skip must hold names of modules; got {pattern!r}")
        listed = NameList([pattern])
        if not any(name in listed for name, _ in modules):
            raise ArgumentError(f"skip must name modules of the model; got {pattern!r}, which matches none")
    kept, wide = None if head else _head(model), kept_in_float32(model)
    skipped = NameList(patterns)
    names: dict[int, list[str]] = {}
    for name, module in modules:
        if is_quantizable(module) and module is not kept and name not in wide and name not in skipped:
            names.setdefault(id(module), []).append(name)
    if not names:
        raise ArgumentError(
            f"model must contain a torch.nn.Linear that is not skipped; got {type(model).__name__} with none"
        )
    return list(names.values())


def quantized(name: str, module: Any, format: Format, device: torch.device | None) -> torch.nn.Module:
    def of(floats: torch.Tensor) -> Weight:
        return quantize(floats.detach().to(device).contiguous(), format)

    with naming_layer(name):
        if is_float_experts(module):
            return Experts(of(module.gate_up_proj), of(module.down_proj), module.act_fn).train(
                module.training
            )
        w = of(float_matrix(module))
        return Linear(w, None if module.bias is None else module.bias.to(w.device)).train(module.training)


def install(model: Any, name: str, layer: torch.nn.Module) -> None:
    tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    if tied and model.get_submodule(name) is _head(model):  # it no longer shares the embedding's matrix
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    model.set_submodule(name, layer)


def _head(model: Any) -> object:
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings()
    return getattr(model, "lm_head", None)
