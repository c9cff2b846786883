"""`kgen.from_pretrained`: checks a folder and the arguments, and has transformers load it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from kgen.checkpoints.folder import read_if_there, settings_of_folder
from kgen.checkpoints.limits import check_values
from kgen.checkpoints.reader import Reader
from kgen.common.checks import checked_float_type
from kgen.errors import ArgumentError, KgenError
from kgen.formats import Format
from kgen.formats.format import as_format
from kgen.integrations.transformers import skeleton
from kgen.integrations.transformers.config import KgenConfig, Opened
from kgen.models.choice import some
from kgen.models.files import TensorFiles, model_folder, weight_files
from kgen.models.saved_reader import SavedReader, reader_of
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
        config = skeleton.read_config(folder / "config.json", settings)
        reader = _reader(folder, config, format)
        if reader and skip:
            raise ArgumentError(f"skip must be empty for {folder}, which is quantized already; got {skip!r}")
        request = KgenConfig(format, skip=skip, fuse=fuse)
        request._opened = Opened(TensorFiles(weight_files(folder)), reader, device, progress)
        with _progress_bars(progress):
            model = _loaded(folder, config, request, request._opened, dtype or skeleton.usual_dtype(config))
    # As after `quantize_model`, it may be cast, and saved with a state_dict of the caller's.
    for attribute in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(attribute, None)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model.requires_grad_(False)


def _loaded(folder: Path, config: Any, request: KgenConfig, opened: Opened, dtype: torch.dtype) -> Any:
    kind, config = skeleton.model_class(folder / "config.json", config)
    generation_config = skeleton.read_generation_config(folder) if kind.can_generate() else None
    try:
        model, report = kind.from_pretrained(
            None,
            config=config,
            # Given the folder, transformers would map its files, which then count as the process's memory.
            state_dict={key: _Unread(opened.files, key) for key in opened.files.blanks},
            quantization_config=request,
            dtype=dtype,
            generation_config=generation_config,
            use_kernels=False,  # they are code from the hub
            output_loading_info=True,
        )
    except (KgenError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not opened.built:
            raise skeleton.unusable(folder / "config.json", error) from error
        if "above report" not in str(error):
            raise
        raise ArgumentError(f"{folder} must hold tensors that fit {kind.__name__}: {error}") from error
    if strays := sorted(report["unexpected_keys"]):
        raise ArgumentError(f"{kind.__name__} has no place for the files' {some(strays)}")
    if gaps := sorted(report["missing_keys"]):
        raise ArgumentError(f"the files must hold {some(gaps)}; got no such tensor")
    return model


class _Unread:
    """A tensor that is read when it is indexed, as safetensors' slices are."""

    def __init__(self, files: TensorFiles, key: str) -> None:
        self._files, self._key = files, key

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._files.read({"": self._key}, torch.device("cpu"))[""][index]


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    if shown:
        yield
        return
    previous = set_tqdm_hook(lambda _, args, kwargs: EmptyTqdm(*args, **kwargs))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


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
    settings, name = settings_of_folder(found[0] or found[1], partial(read_if_there, folder))
    source = f"{folder / name}: quantization_config"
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
    return reader_of(settings, source)
