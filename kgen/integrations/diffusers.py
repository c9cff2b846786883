"""Importing this registers kgen's quantizer with diffusers, which then loads and saves models on kgen."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from kgen.errors import ArgumentError, DependencyError
from kgen.integrations import peft_watch as _peft_watch  # noqa: F401
from kgen.models import choice, placement, swap
from kgen.models.files import TensorFiles, files_of_a_save
from kgen.models.fusion import DIFFUSION_SIBLINGS
from kgen.models.quantizing import Quantizing
from kgen.models.request import Request
from kgen.models.saved_reader import reader_of
from kgen.models.stored_layers import StoredLayers, home_of

try:
    from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
    from diffusers.quantizers.base import DiffusersQuantizer
    from diffusers.quantizers.quantization_config import QuantizationConfigMixin
except ImportError as error:
    raise DependencyError(
        f"this needs diffusers 0.43 or later, which pip installs with kgen's 'diffusers' extra ({error})"
    ) from error

with suppress(DependencyError):  # for a pipeline's text encoders
    import kgen.integrations.transformers  # noqa: F401

__all__ = ["KgenConfig"]


class _Method(str, Enum):  # diffusers asks a method for its value
    kgen = "kgen"


class KgenConfig(Request, QuantizationConfigMixin):
    """Quantizes a float checkpoint as it loads. The arguments are those of `kgen.quantize_model`."""

    quant_method = _Method.kgen


class _Quantizer(DiffusersQuantizer):
    is_compileable = is_serializable = use_keep_in_fp32_modules = True
    is_trainable = supports_parallel_loading = False

    def __init__(self, quantization_config: KgenConfig, **kwargs: Any) -> None:
        quantization_config.check_source(kwargs.get("pre_quantized", True))
        super().__init__(quantization_config, **kwargs)
        self._forget()

    def _forget(self) -> None:
        self._keys: list[str] = []
        self._paths: list[Path] = []
        self._quantizing: Quantizing | None = None
        self._stored: StoredLayers | None = None

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        self._dtype = torch_dtype or torch.bfloat16
        return self._dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._keys, self._paths = list(loaded_keys), list(map(Path, checkpoint_files))
        return self._keys

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        if config.format:
            self._quantizing = Quantizing(model, config.format, config.skip)
            return
        files, modules = TensorFiles(files_of_a_save(self._paths)), dict(model.named_modules())
        homes = {key: home for key in files.blanks if (home := home_of(modules, key))}
        self._stored = StoredLayers(model, files, reader_of(config.to_dict(), "quantization_config"), homes)
        self._stored.check_any()
        self._keys[:] = [key for key in self._keys if key not in self._stored.keys]  # diffusers has this list

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Its second call brings the device map, once that is worked out."""
        if layers := self._quantizing or self._stored:
            placement.refuse_offloading(device_map, layers.names)
        if self._stored:
            self._stored.reserve(lambda name: placement.device_of(device_map or {"": "cpu"}, name))

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        if missing_keys:
            raise ArgumentError(
                f"the files must hold {choice.some(sorted(missing_keys))}; got no such tensor"
            )
        return missing_keys

    def check_if_quantized_param(self, model: Any, value: Any, name: str, *_: Any, **__: Any) -> bool:
        return bool(self._quantizing and name in self._quantizing.awaited)

    def create_quantized_param(
        self, model: Any, value: Any, name: str, device: Any, *_: Any, **__: Any
    ) -> None:
        assert self._quantizing is not None
        owner, _dot, leaf = name.rpartition(".")
        held = self._quantizing.take(name, value.to(device))
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(held, requires_grad=False))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        with placement.keeping_hooks(model):
            if self._quantizing:
                self._quantizing.install(lambda parameter: not parameter.is_meta)
            if self._stored:
                self._stored.load()
            swap.check_input_type(model, self._dtype)
            if self.quantization_config.fuse:
                swap.fuse_layers(model, DIFFUSION_SIBLINGS)
        swap.mark_as_quantized(model)
        self._forget()
        return model


# diffusers has no function that registers a method. OrbitQuant's package keeps its own, if it came first.
AUTO_QUANTIZER_MAPPING["kgen"] = _Quantizer
AUTO_QUANTIZATION_CONFIG_MAPPING["kgen"] = KgenConfig
AUTO_QUANTIZATION_CONFIG_MAPPING.setdefault("orbitquant", KgenConfig)
