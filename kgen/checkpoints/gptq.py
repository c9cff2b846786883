"""GPTQ files, from AutoGPTQ, GPTQModel and Optimum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgen.checkpoints import known_settings
from kgen.checkpoints.gptqmodel import DynamicMethod
from kgen.checkpoints.method import Layout
from kgen.checkpoints.settings import HEAD, NameList, Settings, grouped_format
from kgen.common.sizes import ceil_div
from kgen.errors import ArgumentError

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight

_WORD = (1 << 32) - 1


@dataclass(frozen=True)
class GptqLayout(Layout):
    group_size: int | None
    act_order: bool | None  # None where the config does not say
    one_less: str | None  # what version 1 took 1 from: each "field", or the whole "word", with borrows

    @classmethod
    def of(cls, settings: Settings) -> GptqLayout:
        settings.refuse_unknown(known_settings.GPTQ)
        settings.refuse("is_marlin_format", "kgen reads the plain GPTQ layout")
        settings.choice("pack_dtype", ["int32", "torch.int32"], "int32")
        settings.choice("data_type", ["int"], "int")
        bits = settings.choice("bits", [2, 3, 4, 8])
        one_less = None
        if settings.synonyms(["checkpoint_format", "format"], ["gptq", "gptq_v2"]) == "gptq":
            writer = str(settings.inner("meta").values.get("quantizer")).lower()
            one_less = "word" if "gptqmodel" in writer and bits != 3 else "field"
        act_order = settings.get("desc_act", bool) if "desc_act" in settings.values else None
        return cls(*grouped_format(settings, bits, settings.get("sym", bool, False)), act_order, one_less)

    @property
    def reorders(self) -> bool:
        return bool(self.act_order and self.group_size)

    def weight(self, stored: Stored) -> Weight:
        bits, words = self.format.bits, stored.take("qweight", "int32", None, None)
        n, (k, spare) = words.shape[1], divmod(32 * len(words), bits)
        if spare:
            raise ArgumentError(f"qweight must have a multiple of 3 rows at 3 bits; got {len(words)}")
        groups = ceil_div(k, self.group_size or k)
        zeros = self._zeros(stored, stored.take("qzeros", "int32", groups, ceil_div(n * bits, 32)), n)
        scales = stored.take("scales", "float", groups, n)
        scattered = "g_idx" in stored if self.act_order is None else self.reorders
        g_idx = stored.group_index("g_idx", k, self.group_size, scattered)
        return stored.weight(self.format, stored.fields(words.T, bits, k), scales.T, zeros.T, g_idx=g_idx)

    def _zeros(self, stored: Stored, words: torch.Tensor, n: int) -> torch.Tensor:
        bits = self.format.bits
        largest, middle = (1 << bits) - 1, 1 << (bits - 1)
        if self.one_less == "word":
            words = (words.long() + _WORD // largest).int()  # a one in every field, modulo 2^32
        zeros = stored.fields(words, bits, n)
        if self.one_less == "field":
            zeros = (zeros + 1) & largest
        if self.format.symmetric and (zeros != middle).any():
            raise ArgumentError(
                f"sym is true, so qzeros must all decode to {middle}; got {int(zeros.min())} to "
                f"{int(zeros.max())} as {'gptq' if self.one_less else 'gptq_v2'}: "
                "sym or checkpoint_format is wrong"
            )
        return zeros


class Gptq(DynamicMethod):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, GptqLayout.of)
        self._head = settings.get("lm_head", bool, False)
        self._only = NameList(settings.names("modules_in_block_to_quantize") or ["*"])

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        wanted = self._head if HEAD in name.split(".") else name in self._only
        return super().layout(name, classes) if wanted else None
