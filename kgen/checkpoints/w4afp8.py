"""The files that SGLang calls w4afp8: routed experts in grouped int4, and other layers in FP8 blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kgen.checkpoints import known_settings
from kgen.checkpoints.fp8 import Fp8Layout
from kgen.checkpoints.method import Layout, Method
from kgen.checkpoints.settings import HEAD, NameList, Settings, is_routed_expert
from kgen.common.sizes import ceil_div
from kgen.formats import Format
from kgen.formats.activations.e4m3 import FP8_BLOCK

if TYPE_CHECKING:
    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight

_SCALES = "weight_scale_inv"  # it multiplies


@dataclass(frozen=True)
class _ExpertLayout(Layout):
    scales_may_be_float32: ClassVar = True

    def weight(self, stored: Stored) -> Weight:
        pairs = stored.take("weight", "int8", None, None)
        n, k = len(pairs), 2 * pairs.shape[1]
        codes = stored.fields(pairs, 4, k) ^ 8  # from two's complement
        scales = stored.take(_SCALES, "float", n, ceil_div(k, self.format.group_size))
        input_scale = stored.input_scale("input_scale" in stored)
        return stored.integers(self.format, codes, scales, None, None, input_scale)


class W4afp8(Method):
    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown(known_settings.W4AFP8)
        settings.choice("fmt", ["e4m3"], "e4m3")
        settings.choice("linear_activation_scheme", ["dynamic"], "dynamic")
        if settings.values.get("weight_block_size", [FP8_BLOCK] * 2) != [FP8_BLOCK] * 2:
            raise settings.unsupported("weight_block_size", f"blocks must be {FP8_BLOCK} by {FP8_BLOCK}")
        format = Format("w4afp8", group_size=settings.choice("group_size", [128], 128))
        self.layouts = [_ExpertLayout(format), Fp8Layout(Format("fp8"), scale_names=(_SCALES,))]
        self._skipped = NameList(
            [HEAD, *settings.names("ignored_layers"), *settings.names("modules_to_not_convert")]
        )

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        experts, others = self.layouts
        return None if name in self._skipped else experts if is_routed_expert(name) else others

    def layout_shown_by(self, stored: Stored) -> Layout | None:
        """Converters differ over shared experts, and over those of multi-token prediction."""
        experts, others = self.layouts
        if stored.holds("weight", "int8"):
            return experts
        return others if stored.holds("weight", "e4m3") else None
