"""NVIDIA's ModelOpt, whose settings lie in config.json or, under "quantization", in hf_quant_config.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.checkpoints import known_settings
from kgen.checkpoints.fp8 import Fp8Layout
from kgen.checkpoints.method import Layout, Method
from kgen.checkpoints.microscaled import MicroscaledLayout
from kgen.checkpoints.settings import HEAD, NameList, Settings, closest_entry
from kgen.checkpoints.w4afp8 import W4afp8
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.activations.e4m3 import FP8_BLOCK

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


class _RowLayout(Fp8Layout):
    def weight(self, stored: Stored) -> Weight:
        """In a stack, ModelOpt gives each expert one scale, whatever the config says."""
        if "weight_scale" in stored and not stored.dims("weight_scale"):
            codes = stored.take("weight", "e4m3", None, None)
            return stored.weight(self.format, codes, stored.scalar("weight_scale"))
        return super().weight(stored)


class _Nvfp4Layout(MicroscaledLayout):
    def _divisor(self, stored: Stored) -> torch.Tensor:
        stored.pass_over("input_scale")  # the range of FP4 activations
        return stored.scalar("weight_scale_2").float().reciprocal()


_MIXED = "mixed_precision"
_LAYOUTS: dict[str, Layout] = {
    "fp8": Fp8Layout(Format("fp8", weight_scale="tensor", activation_scale="token"), static=True),
    "fp8_per_channel_per_token": _RowLayout(Format("fp8", weight_scale="row", activation_scale="token")),
    "fp8_pb_wo": Fp8Layout(Format("fp8a16", weight_scale="block")),
    "mxfp8": MicroscaledLayout(Format("mxfp8")),
    **dict.fromkeys(["mxfp4", "w4a16_mxfp4"], MicroscaledLayout(Format("mxfp4"))),
    "w4a8_mxfp4_fp8": MicroscaledLayout(Format("mxfp4", activations="fp8"), static=True),
    **dict.fromkeys(["nvfp4", "w4a16_nvfp4"], _Nvfp4Layout(Format("nvfp4"))),
}


def _layout(settings: Settings) -> Layout:
    layout = _LAYOUTS[settings.choice("quant_algo", list(_LAYOUTS))]
    settings.refuse_unknown(known_settings.MODELOPT)
    settings.refuse("pre_quant_scale", "kgen would not scale the input")
    settings.refuse("has_zero_point", "floats have none")
    size = layout.format.options.get("group_size", FP8_BLOCK)
    settings.choice("group_size", [size], size)
    return layout


class ModelOpt(Method):
    """`config_groups` only restates `quant_algo` for other readers, so it is not read."""

    def __init__(self, settings: Settings) -> None:
        self._usual: Layout | None = None
        self._own: dict[str, Layout] = {}
        if settings.get("quant_algo", str).lower() == _MIXED:
            settings.refuse_unknown(known_settings.MODELOPT)
            listed = settings.inner("quantized_layers")
            self._own = {name: _layout(listed.inner(name)) for name in listed.values}
            if not self._own:
                raise ArgumentError(
                    f"{listed.path} must name the layers of a MIXED_PRECISION model; got none"
                )
        else:
            self._usual = _layout(settings)
        self.layouts = [self._usual] if self._usual else list(dict.fromkeys(self._own.values()))
        self._skipped = NameList([*settings.names("exclude_modules"), *settings.names("ignore")] or [HEAD])

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        if own := closest_entry(self._own, name):
            return self._own[own]
        return None if name in self._skipped else self._usual


def is_modelopts(config: Mapping[str, Any]) -> bool:
    """Its older releases name no method, and vLLM fills in names of its own."""
    inner, named = config.get("quantization"), config.get("quant_method") or "modelopt"
    settings = inner if isinstance(inner, Mapping) else config
    return str(named).startswith("modelopt") and "quant_algo" in settings


def modelopt_method(whole: Settings) -> Method:
    if "quantization" not in whole.values:
        return ModelOpt(whole)
    whole.refuse_unknown(["producer", "quant_method", "quantization"])
    settings = whole.inner("quantization")
    mixed = settings.get("quant_algo", str).lower() == _MIXED
    if mixed and "producer" not in whole.values and "quantized_layers" not in settings.values:
        # TensorRT-LLM's converter says no more than this of the files that SGLang calls w4afp8.
        settings.refuse_unknown(["kv_cache_quant_algo", "quant_algo"])
        return W4afp8(Settings({}, settings.path))
    return ModelOpt(settings)
