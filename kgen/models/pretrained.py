"""Loads a checkpoint into a transformers model, one layer at a time, so that no float copy of it exists."""

from __future__ import annotations

import os
import threading
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from kgen.checkpoints.limits import check_values
from kgen.checkpoints.reader import Reader
from kgen.common.checks import FLOATS, checked_float_type, checked_tensor
from kgen.common.jsonfile import read_object
from kgen.errors import ArgumentError, naming_layer
from kgen.formats import Format
from kgen.formats.format import as_format
from kgen.models import expert_files, skeleton, swap
from kgen.models.experts import Experts, is_float_experts
from kgen.models.files import TensorFiles, model_folder
from kgen.models.float32 import Float32Linear, kept_in_float32
from kgen.models.normed import NormedLinear
from kgen.models.saved_reader import NORM_EPS, SavedReader
from kgen.nn import Linear
from kgen.weight import Weight
from kgen.weight.storage import checked_device

# To build a model, transformers changes torch's default dtype and patches torch.nn.init for every thread.
_one_load = threading.Lock()
os.register_at_fork(after_in_child=lambda: globals().update(_one_load=threading.Lock()))


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    format: str | Format | None = None,
    skip: str | Iterable[str] = (),
    fuse: bool = True,
    revision: str | None = None,
    progress: bool = True,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    torch_dtype: torch.dtype | str | None = None,
    trust_remote_code: bool | None = False,
    **settings: Any,
) -> Any:
    """A transformers model on kgen's layers, from a folder or a name on the Hugging Face hub.

    `device` defaults to the GPU if there is one, and `dtype` to the checkpoint's, with bf16 for float32.
    A float checkpoint needs a `format` to be quantized to, and takes `skip` as `quantize_model` does.
    `settings` override those of the model's config. The other keywords are as in transformers.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = checked_device(device)
    format = None if format is None else as_format(format)
    if trust_remote_code:
        raise ArgumentError("trust_remote_code must be False, since kgen runs no repository's code; got True")
    dtype = _requested_dtype(dtype, torch_dtype)
    folder = model_folder(
        path,
        subfolder,
        revision=revision,
        token=token,
        cache_dir=cache_dir,
        local_files_only=local_files_only,
        force_download=force_download,
    )
    with _one_load:
        config = skeleton.read_config(folder, settings)
        reader = _reader(folder, config, format)
        if reader and skip:
            raise ArgumentError(f"skip must be empty for {folder}, which is quantized already; got {skip!r}")
        if dtype is None:
            dtype = torch.float16 if config.dtype is torch.float16 else torch.bfloat16
        files = TensorFiles(folder)
        model = skeleton.empty_model(folder, config, dtype, device)
        swap.mark_as_quantized(model)

        loader = _Loader(model, files, device)
        layers = [name for name, module in model.named_modules() if swap.is_quantizable(module)]
        to_quantize = {names[0] for names in swap.chosen_layers(model, skip, head=False)}
        for name in tqdm(layers, desc="loading", unit="layer", disable=not progress):
            if is_float_experts(model.get_submodule(name)):
                loader.load_experts(name, reader, format if name in to_quantize else None)
            elif reader:
                loader.load_quantized(name, reader)
            elif format and name in to_quantize:
                loader.quantize(name, format)
        loader.load_the_rest()
        if reader and not any(isinstance(module, Linear) for module in model.modules()):
            raise ArgumentError(
                f"{folder} must hold quantized layers, as its quantization_config says; got only floats: "
                "to quantize them, remove that config and pass format="
            )
        if fuse:
            swap.fuse_layers(model)
        return model


def _requested_dtype(dtype: object, torch_dtype: object) -> torch.dtype | None:
    asked = {
        checked_float_type(name, getattr(torch, value, value) if isinstance(value, str) else value)
        for name, value in (("dtype", dtype), ("torch_dtype", torch_dtype))
        if value not in (None, "auto")
    }
    if len(asked) > 1:
        raise ArgumentError(f"dtype and torch_dtype must agree; got {dtype} and {torch_dtype}")
    return next(iter(asked), None)


def _reader(folder: Path, config: Any, format: Format | None) -> Reader | SavedReader | None:
    """Takes the quantization_config out of the config, lest transformers act on it."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    settings, source = found[0] or found[1], f"{folder / 'config.json'}: quantization_config"
    if not settings and (beside := folder / "quantize_config.json").exists():
        settings, source = read_object(beside), f"{beside}: quantization_config"
        check_values(settings, source)
    if not settings:
        if format is None:
            raise ArgumentError(
                f"{folder} has no quantization_config: to quantize it, pass format='w4a16' or another"
            )
        return None
    if format is not None:
        raise ArgumentError(f"format must be None for {folder}, which is quantized already; got {format}")
    if not isinstance(settings, Mapping):
        raise ArgumentError(f"{source} must be an object; got {settings!r:.60}")
    return (SavedReader if settings.get("quant_method") == "kgen" else Reader)(settings, source)


class _Loader:
    """Every tensor of the files must find its place in the model, and every place its tensor."""

    def __init__(self, model: Any, files: TensorFiles, device: torch.device) -> None:
        self._model, self._files, self._device = model, files, device
        self._unread = skeleton.model_names(model, files.keys)
        self._sorted = sorted(self._unread)
        self._wide = kept_in_float32(model)

    def load_quantized(self, name: str, reader: Reader | SavedReader) -> None:
        module, keys = self._model.get_submodule(name), self._unread_in(name)
        if not keys:  # a tied head, or a gap that is reported later
            return
        tensors = self._files.read(keys, self._device)
        stored_name = _stored_name(keys)
        classes = [kind.__name__ for kind in type(module).__mro__]
        loaded = reader.load(stored_name, tensors, swap.float_matrix(module).shape, classes)
        if loaded is None:
            return
        w, bias, norm = loaded
        if bias is None and module.bias is not None:
            raise ArgumentError(f"layer {stored_name}: the model gives it a bias; got none in the files")
        if bias is not None and module.bias is None and not bias.any():  # as AutoGPTQ writes
            bias = None
        if norm:
            self._model.config.quantization_config[NORM_EPS] = norm[1]
            return self._install(name, NormedLinear(w, bias, norm[0].to(module.weight.dtype), norm[1]))
        wide = name in self._wide
        self._install(name, Float32Linear(w, bias, module.weight.dtype) if wide else Linear(w, bias))

    def load_experts(self, name: str, reader: Reader | SavedReader | None, format: Format | None) -> None:
        module: Any = self._model.get_submodule(name)
        keys = self._unread_in(name)
        if not keys or "down_proj" in keys:  # a gap that is reported later, or floats as the model holds them
            return self.quantize(name, format) if format else None
        stored_name, tensors = _stored_name(keys), self._files.read(keys, self._device)
        parts: list[Any]
        with naming_layer(stored_name):
            if isinstance(reader, SavedReader) and "down.weight.header" in tensors:
                parts = reader.load_experts(module, tensors)
            else:
                load = reader.load if reader else lambda *_: None
                parts = expert_files.joined(
                    module,
                    tensors,
                    lambda part, own, shape: load(f"{stored_name}.{part}", own, shape, ["Linear"]),
                )
        if isinstance(parts[0], Weight):
            return self._install(name, Experts(parts[0], parts[1], module.act_fn))
        for leaf, floats in zip(Experts.PARTS.values(), parts):
            floats = floats if format else floats.to(self._dtype(f"{name}.{leaf}", getattr(module, leaf)))
            setattr(module, leaf, torch.nn.Parameter(floats, requires_grad=False))
        self._install(name, swap.quantized(name, module, format, self._device) if format else module)

    def quantize(self, name: str, format: Format) -> None:
        """From the file's own precision, which may be higher than the model's."""
        module = self._model.get_submodule(name)
        for leaf, _ in list(module.named_parameters()):
            if f"{name}.{leaf}" not in self._unread:
                raise ArgumentError(f"the files must hold {name}.{leaf}; got no such tensor")
            self._place(f"{name}.{leaf}", cast=leaf == "bias")
        self._install(name, swap.quantized(name, module, format, self._device))

    def load_the_rest(self) -> None:
        model = self._model
        places = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        strays = [
            key for n, key in self._unread.items() if n not in places and not skeleton.is_needless(model, n)
        ]
        if strays:
            raise ArgumentError(f"{type(model).__name__} has no place for the files' {_some(strays)}")
        for name in [name for name in self._unread if name in places]:
            self._place(name, cast=True)
        skeleton.tie_weights(model)
        if gaps := [name for name, t in (*model.named_parameters(), *model.named_buffers()) if t.is_meta]:
            raise ArgumentError(f"the files must hold {_some(gaps)}; got no such tensor")

    def _place(self, name: str, cast: bool) -> None:
        owner, _, leaf = name.rpartition(".")
        module, key = self._model.get_submodule(owner), self._unread.pop(name)
        empty, tensor = getattr(module, leaf), self._files.read({leaf: key}, self._device)[leaf]
        # Codes that were cast to floats would run, and give nonsense.
        checked_tensor(key, tensor, FLOATS if empty.is_floating_point() else [empty.dtype], empty.shape)
        tensor = tensor.to(self._dtype(name, empty)) if cast else tensor
        is_parameter = isinstance(empty, torch.nn.Parameter)
        setattr(module, leaf, torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def _dtype(self, name: str, empty: torch.Tensor) -> torch.dtype:
        return torch.float32 if name in self._wide and empty.is_floating_point() else empty.dtype

    def _install(self, name: str, layer: torch.nn.Module) -> None:
        swap.install(self._model, name, layer.eval())
        for leaf in self._unread_in(name):
            del self._unread[f"{name}.{leaf}"]

    def _unread_in(self, module: str) -> dict[str, str]:
        start, stop = (bisect_left(self._sorted, module + mark) for mark in "./")  # "/" sorts just after "."
        names = [name for name in self._sorted[start:stop] if name in self._unread]
        return {name.removeprefix(f"{module}."): self._unread[name] for name in names}


def _stored_name(keys: Mapping[str, str]) -> str:
    """The files' name for a module, which the config's lists go by, from those of its tensors."""
    leaf, key = next(iter(keys.items()))
    return key.removesuffix(f".{leaf}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
