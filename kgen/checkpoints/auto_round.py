"""AutoRound's own method: settings of its own, over tensors in GPTQ's layout or AWQ's."""

from __future__ import annotations

from collections.abc import Sequence

from kgen.checkpoints import known_settings
from kgen.checkpoints.awq import AwqLayout
from kgen.checkpoints.gptq import GptqLayout
from kgen.checkpoints.method import Layout, Method
from kgen.checkpoints.settings import HEAD, NameList, Settings, closest_entry, grouped_format

_USUAL, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_PACKINGS = [_USUAL, _AWQ, "auto_round", "auto_round:gptqmodel"]  # the last two store zero points as they are
_BLOCK_LISTS = ("block_name_to_quantize", "to_quant_block_names", "quant_block_list")
_REGEX_MARKS = frozenset(r"*+?|^$()[]\{")


def _layout(settings: Settings) -> Layout | None:
    if settings.get("bits", int) >= 16:
        return None
    settings.refuse_unknown(known_settings.AUTO_ROUND)
    settings.choice("data_type", ["int"], "int")
    if settings.get("act_bits", int, 16) < 16:
        raise settings.unsupported("act_bits", "kgen reads AutoRound's files for 16-bit activations")
    symmetric = settings.get("sym", bool)
    # Only symmetric zero points would show that a guess at the packing was wrong.
    known = "packing_format" in settings.values or not symmetric
    packing = settings.choice("packing_format", _PACKINGS) if known else _USUAL
    if packing == _AWQ:
        return AwqLayout(*grouped_format(settings, settings.choice("bits", [4]), symmetric))
    format, group_size = grouped_format(settings, settings.choice("bits", range(2, 9)), symmetric)
    return GptqLayout(format, group_size, act_order=False, one_less="field" if packing == _USUAL else None)


def _blocks(settings: Settings) -> list[str]:
    """How the quantized layers' names begin."""
    key = next((key for key in _BLOCK_LISTS if settings.values.get(key)), _BLOCK_LISTS[0])
    listed = settings.values.get(key)
    return [name.strip() for name in listed.split(",")] if isinstance(listed, str) else settings.names(key)


class AutoRound(Method):
    def __init__(self, settings: Settings) -> None:
        extra = settings.inner("extra_config")
        shared = {key: value for key, value in settings.values.items() if key != "extra_config"}
        self._usual = _layout(settings)
        self._blocks = NameList(f"{each}*" for each in _blocks(settings) or [""])
        self._own = {
            own: _layout(Settings(shared | extra.inner(own).values, extra.inner(own).path))
            for own in extra.values
        }
        self._patterns = {own: extra.pattern(f".*(?:{own})") for own in self._own if _REGEX_MARKS & set(own)}
        self.layouts = list(dict.fromkeys(filter(None, [self._usual, *self._own.values()])))
        if not self.layouts:
            raise settings.unsupported("bits", "it leaves every layer in floats")

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        matching = (own for own, pattern in self._patterns.items() if pattern.match(name))
        if own := closest_entry(self._own, name) or next(matching, None):
            return self._own[own]
        return self._usual if name in self._blocks and HEAD not in name.split(".") else None
