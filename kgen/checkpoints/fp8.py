"""Fine-grained FP8 files, as DeepSeek and transformers write them, and their one-scale form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgen.checkpoints.method import Layout, UniformMethod
from kgen.checkpoints.settings import HEAD, Settings
from kgen.formats import FP8_BLOCK, Format, ceil_div

if TYPE_CHECKING:
    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class Fp8Layout(Layout):
    static: bool

    def weight(self, stored: Stored) -> Weight:
        codes = stored.take("weight", "e4m3", None, None)
        # Both names hold multipliers. Files made for vLLM use weight_scale and input_scale.
        name = "weight_scale" if "weight_scale" in stored else "weight_scale_inv"
        kind = "e8m0" if self.format.ue8m0 and stored.holds(name, "e8m0") else "float"
        if self.format.weight_scale == "tensor":
            scales = stored.scalar(name, kind)
        else:
            scales = stored.take(name, kind, *(ceil_div(size, FP8_BLOCK) for size in codes.shape))
        if kind == "e8m0":
            scales = stored.powers_of_two(scales)
        input_name = "input_scale" if "input_scale" in stored else "activation_scale"
        input_scale = stored.scalar(input_name) if self.static else None
        return stored.weight(self.format, codes, scales, input_scale=input_scale)


class Fp8(UniformMethod):
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", ["e4m3"], "e4m3")
        static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
        block = settings.values.get("weight_block_size")
        if block not in (None, [FP8_BLOCK] * 2, (FP8_BLOCK,) * 2):
            raise settings.unsupported("weight_block_size", f"blocks must be {FP8_BLOCK} by {FP8_BLOCK}")
        format = Format(
            "fp8",
            weight_scale="block" if block else "tensor",
            activation_scale="block" if block and not static else "token",
            ue8m0=settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0",
        )
        self.layouts = [Fp8Layout(format, static)]
        self._skipped = settings.names("modules_to_not_convert") + settings.names("ignored_layers") or [HEAD]
