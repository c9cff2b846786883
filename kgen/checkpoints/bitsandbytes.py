"""bitsandbytes' 4-bit files: nf4 and fp4, with plain or doubly quantized scales."""

from __future__ import annotations

import json
from dataclasses import dataclass
from math import gcd
from typing import TYPE_CHECKING

from kgen.checkpoints import known_settings
from kgen.checkpoints.limits import check_values
from kgen.checkpoints.method import Layout, UniformMethod
from kgen.checkpoints.settings import HEAD, NameList, Settings
from kgen.common.sizes import MAX_K, MAX_N, ceil_div, checked_size
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.format import as_format

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight

_KINDS = ["fp4", "nf4"]
_STATE = "weight.quant_state.bitsandbytes__"


@dataclass(frozen=True)
class BitsandbytesLayout(Layout):
    def weight(self, stored: Stored) -> Weight:
        state = self._state(stored)
        state.refuse_unknown(known_settings.BITSANDBYTES_STATE)
        state.choice("quant_type", [self.format.scheme])
        shape, block = (
            state.values.get("shape"),
            checked_size("blocksize", state.get("blocksize", int), 1, MAX_N),
        )
        if not isinstance(shape, list) or len(shape) != 2:
            raise state.unsupported("shape", "it must be [N, K]")
        n, k = checked_size("shape[0]", shape[0], 1, MAX_N), checked_size("shape[1]", shape[1], 1, MAX_K)
        if gcd(block, k) % 32:
            raise ArgumentError(f"blocksize and K must be multiples of 32; got {block} and {k}")
        format = self.format_at(gcd(block, k))
        size = format.group_size

        pairs = stored.take_bytes("weight", n * k // 2)
        codes = stored.fields((pairs << 4 | pairs >> 4).view(n, -1), 4, k)  # the file has even k high
        scales = _absmax(stored, state, ceil_div(n * k, block)).repeat_interleave(block // size)
        levels = stored.take("weight.quant_map", "float", 16)
        return stored.weight(format, codes, scales[: n * k // size].view(n, -1), levels=levels)

    def format_at(self, k: int) -> Format:
        """The file's blocks run across the ends of rows, so a group must divide K."""
        return as_format(self.format, group_size=32) if k % self.format.group_size else self.format

    def _state(self, stored: Stored) -> Settings:
        name = _STATE + self.format.scheme
        text = bytes(stored.take(name, "uint8", None).tolist())
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"{name} must be JSON text; got {text[:80]!r}") from error
        check_values(values, name)
        return Settings(values, name)


def _absmax(stored: Stored, state: Settings, blocks: int) -> torch.Tensor:
    if "nested_blocksize" not in state.values:
        return stored.take("weight.absmax", "float", blocks)
    run = checked_size("nested_blocksize", state.get("nested_blocksize", int), 1, MAX_N)
    indices = stored.take("weight.absmax", "uint8", blocks).int()
    levels = stored.take("weight.nested_quant_map", "float", 256).float()
    sizes = stored.take("weight.nested_absmax", "float", ceil_div(blocks, run)).float()
    return levels[indices] * sizes.repeat_interleave(run)[:blocks] + state.get("nested_offset", float)


class Bitsandbytes(UniformMethod):
    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown(known_settings.BITSANDBYTES)
        for key in ("load_in_8bit", "_load_in_8bit"):
            settings.refuse(key, "kgen reads only the 4-bit files")
        self.layouts = [BitsandbytesLayout(Format(settings.choice("bnb_4bit_quant_type", _KINDS, "fp4")))]
        self._skipped = NameList(settings.names("llm_int8_skip_modules") or [HEAD])
