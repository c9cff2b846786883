"""GPTQ files, from AutoGPTQ, GPTQModel and Optimum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from kgen.checkpoints import known_settings
from kgen.checkpoints.gptqmodel import DynamicMethod
from kgen.checkpoints.method import Layout
from kgen.checkpoints.settings import HEAD, NameList, Settings, against_tokens, grouped_format
from kgen.common.sizes import ceil_div
from kgen.errors import ArgumentError

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight

_WORD = (1 << 32) - 1
# GPTQModel stores each 32 codes as planes of these widths, the lowest bits first.
_PLANES = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}


@dataclass(frozen=True)
class GptqLayout(Layout):
    group_size: int | None
    act_order: bool | None  # None where the config does not say
    one_less: str | None  # what version 1 took 1 from: each "field", or the whole "word", with borrows
    planar: bool = False

    @classmethod
    def of(cls, settings: Settings) -> GptqLayout:
        settings.refuse_unknown(known_settings.GPTQ)
        settings.refuse("is_marlin_format", "kgen reads the plain GPTQ layout")
        settings.choice("pack_dtype", ["int32", "torch.int32"], "int32")
        settings.choice("data_type", ["int"], "int")
        bits, one_less = settings.choice("bits", range(2, 9)), None
        version = settings.synonyms(["checkpoint_format", "format"], ["gptq", "gptq_v2", "gptq_p"])
        by_gptqmodel = "gptqmodel" in str(settings.inner("meta").values.get("quantizer")).lower()
        planar = bits in _PLANES and (version == "gptq_p" or (by_gptqmodel and bits > 4))
        if bits in _PLANES and bits > 4 and not planar:
            raise settings.unsupported("bits", "writers pack that width in two ways, and kgen reads 'gptq_p'")
        if version == "gptq":
            one_less = "word" if by_gptqmodel and 32 % bits == 0 else "field"
        act_order = settings.get("desc_act", bool) if "desc_act" in settings.values else None
        format, group_size = grouped_format(settings, bits, settings.get("sym", bool, False))
        if _asks_for_fp8_tokens(settings) and not act_order:
            format = against_tokens(format, "float")
        return cls(format, group_size, act_order, one_less, planar)

    @property
    def reorders(self) -> bool:
        return bool(self.act_order and self.group_size)

    def weight(self, stored: Stored) -> Weight:
        bits, words = self.format.bits, stored.take("qweight", "int32", None, None)
        n, (k, spare) = words.shape[1], divmod(32 * len(words), bits)
        if spare:
            raise ArgumentError(
                f"qweight must have a multiple of {bits} rows at {bits} bits; got {len(words)}"
            )
        groups = ceil_div(k, self.group_size or k)
        zeros = self._zeros(stored, stored.take("qzeros", "int32", groups, ceil_div(n * bits, 32)), n)
        scales = stored.take("scales", "float", groups, n)
        scattered = "g_idx" in stored if self.act_order is None else self.reorders
        g_idx = stored.group_index("g_idx", k, self.group_size, scattered)
        stored.pass_over("activation_global_scale_bits", "int32")  # the range of FP4 activations
        return stored.integers(self.format, self._fields(stored, words.T, k), scales.T, zeros.T, g_idx)

    def _fields(self, stored: Stored, words: torch.Tensor, count: int) -> torch.Tensor:
        bits = self.format.bits
        if not self.planar:
            return stored.fields(words, bits, count)
        if count % 32:
            raise ArgumentError(f"N and K must be multiples of 32 for 'gptq_p' at {bits} bits; got {count}")
        runs, low = words.reshape(-1, bits), 0
        codes = stored.fields(runs[:, : _PLANES[bits][0]], _PLANES[bits][0], 32)
        for below, width in pairwise(_PLANES[bits]):
            low += below
            codes |= stored.fields(runs[:, low : low + width], width, 32) << low
        return codes.reshape(len(words), count)

    def _zeros(self, stored: Stored, words: torch.Tensor, n: int) -> torch.Tensor:
        bits = self.format.bits
        largest, middle = (1 << bits) - 1, 1 << (bits - 1)
        if self.one_less == "word":
            words = (words.long() + _WORD // largest).int()  # a one in every field, modulo 2^32
        zeros = self._fields(stored, words, n)
        if self.one_less == "field":
            zeros = (zeros + 1) & largest
        if self.format.options.get("symmetric", True) and (zeros != middle).any():
            raise ArgumentError(
                f"sym is true, so qzeros must all decode to {middle}; got {int(zeros.min())} to "
                f"{int(zeros.max())} as {'gptq' if self.one_less else 'gptq_v2'}: "
                "sym or checkpoint_format is wrong"
            )
        return zeros


def _asks_for_fp8_tokens(settings: Settings) -> bool:
    """By GPTQModel's `activation`. Where that asks for NVFP4 in any layer, all tokens stay 16-bit."""
    if not (given := settings.values.get("activation")):
        return False
    activation = Settings({"mode": given} if isinstance(given, str) else given, f"{settings.path}.activation")
    activation.refuse_unknown(known_settings.GPTQMODEL_ACTIVATION)
    return activation.choice("mode", ["w4afp8", "w4a_nvfp4"]) == "w4afp8"


class Gptq(DynamicMethod):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, GptqLayout.of)
        self._head = settings.get("lm_head", bool, False)
        self._only = NameList(settings.names("modules_in_block_to_quantize") or ["*"])

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        wanted = self._head if HEAD in name.split(".") else name in self._only
        return super().layout(name, classes) if wanted else None
