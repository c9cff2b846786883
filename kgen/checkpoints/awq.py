"""AWQ files in the "gemm" layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kgen.checkpoints import known_settings
from kgen.checkpoints.gptqmodel import DynamicMethod
from kgen.checkpoints.method import Layout
from kgen.checkpoints.settings import NameList, Settings, grouped_format, usually_skipped
from kgen.common.sizes import ceil_div

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight

_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class AwqLayout(Layout):
    group_size: int | None

    def weight(self, stored: Stored) -> Weight:
        words = stored.take("qweight", "int32", None, None)
        k, width = words.shape
        groups = ceil_div(k, self.group_size or k)
        scales, zeros = stored.take("scales", "float", groups, 8 * width), None
        if "qzeros" in stored or not self.format.symmetric:
            zeros = _by_output(stored, stored.take("qzeros", "int32", groups, width))
        g_idx = stored.groups_in_order(k, self.group_size)
        return stored.weight(self.format, _by_output(stored, words), scales.T, zeros, g_idx=g_idx)


def _by_output(stored: Stored, words: torch.Tensor) -> torch.Tensor:
    """[N, rows] from [rows, N / 8]."""
    nibbles = stored.fields(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
    return nibbles[..., _NIBBLE_OF_COLUMN].flatten(1).T.contiguous()


def _layout(settings: Settings) -> AwqLayout:
    settings.refuse_unknown(known_settings.AWQ)
    settings.refuse("activation", "kgen would not quantize activations in that way")
    settings.synonyms(["version", "format", "checkpoint_format"], ["gemm"])
    settings.choice("pack_dtype", ["int32", "torch.int32"], "int32")
    settings.choice("data_type", ["int"], "int")
    if str(settings.values.get("backend")).lower().replace("_", "-") == "llm-awq":
        raise settings.unsupported("backend", "kgen reads AutoAWQ's layout")
    bits, symmetric = settings.choice("bits", [4]), not settings.get("zero_point", bool, True)
    return AwqLayout(*grouped_format(settings, bits, symmetric))


class Awq(DynamicMethod):
    scales_activations: ClassVar = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, _layout)
        self._skipped = NameList(settings.names("modules_to_not_convert") or usually_skipped(settings))
