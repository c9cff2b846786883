"""FP8 files with a scale a block, row or tensor, as DeepSeek, transformers, GPTQModel and FBGEMM write."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgen.checkpoints import known_settings
from kgen.checkpoints.gptqmodel import DynamicMethod
from kgen.checkpoints.method import Layout, UniformMethod
from kgen.checkpoints.settings import HEAD, NameList, Settings, usually_skipped
from kgen.common.sizes import ceil_div
from kgen.formats import Format
from kgen.formats.activations.e4m3 import FP8_BLOCK

if TYPE_CHECKING:
    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class Fp8Layout(Layout):
    static: bool = False
    scale_names: tuple[str, ...] = ("weight_scale",)  # any one of them
    input_scale_names: tuple[str, ...] = ("input_scale",)
    scale_divides: bool = False

    def weight(self, stored: Stored) -> Weight:
        codes, name = stored.take("weight", "e4m3", None, None), stored.first_of(*self.scale_names)
        kind = "e8m0" if self.format.options.get("ue8m0") and stored.holds(name, "e8m0") else "float"
        if self.format.weight_scale == "tensor":
            scales = stored.scalar(name, kind)
        elif self.format.weight_scale == "row":
            scales = stored.take_squeezed(name, kind, len(codes), 1)
        else:
            scales = stored.take_squeezed(name, kind, *(ceil_div(size, FP8_BLOCK) for size in codes.shape))
        if kind == "e8m0":
            scales = stored.powers_of_two(scales)
        if self.scale_divides:
            scales = scales.float().reciprocal()
        input_scale = stored.input_scale(self.static, stored.first_of(*self.input_scale_names))
        return stored.weight(self.format, codes, scales, input_scale=input_scale)


def _layout(settings: Settings) -> Fp8Layout:
    settings.refuse_unknown(known_settings.FP8)
    settings.refuse("activation", "kgen would not quantize activations in that way")
    for key in ("fmt", "format", "checkpoint_format"):
        settings.choice(key, ["e4m3", "float8_e4m3", "float8_e4m3fn", "fp8"], "e4m3")
    for key, only in {"bits": 8, "group_size": -1, "sym": True, "expert_dtype": "fp8"}.items():
        settings.choice(key, [only], only)
    static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    block = settings.values.get("weight_block_size")
    # Only GPTQModel writes these two, and either implies the other's default.
    divides = not settings.values.keys().isdisjoint(["weight_scale_semantics", "weight_scale_method"])
    settings.choice("weight_scale_semantics", ["inverse"], "inverse")
    implied = "block" if block is not None else "row" if divides else "tensor"
    weight_scale = settings.choice("weight_scale_method", ["tensor", "row", "block"], implied)
    if weight_scale == "block" and block not in ([FP8_BLOCK] * 2, (FP8_BLOCK,) * 2):
        raise settings.unsupported("weight_block_size", f"blocks must be {FP8_BLOCK} by {FP8_BLOCK}")
    format = Format(
        "fp8",
        weight_scale=weight_scale,
        activation_scale="block" if weight_scale == "block" and not static else "token",
        ue8m0=settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0",
    )
    # Files made for vLLM use weight_scale and input_scale.
    names = ("weight_scale_inv",) if divides else ("weight_scale_inv", "weight_scale")
    return Fp8Layout(format, static, names, ("activation_scale", "input_scale"), divides)


class Fp8(DynamicMethod):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, _layout)
        listed = settings.names("modules_to_not_convert") + settings.names("ignored_layers")
        self._skipped = NameList(listed or usually_skipped(settings))


class FbgemmFp8(UniformMethod):
    """`activation_scale_ub` makes FBGEMM clip a token's outliers. kgen scales for them, and clips none."""

    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown(known_settings.FBGEMM_FP8)
        self.layouts = [Fp8Layout(Format("fp8", weight_scale="row", activation_scale="token"))]
        self._skipped = NameList(settings.names("modules_to_not_convert") or [HEAD])
