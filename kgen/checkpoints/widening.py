"""The same weights against 16-bit tokens, for a card that lacks the tensor cores which a file asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kgen.formats import Format, weight_format
from kgen.jit.program import capability

if TYPE_CHECKING:
    from kgen.quant.plain import PlainWeight
    from kgen.weight import Weight


def format_on(format: Format, arch: str | None) -> Format:
    """None is the CPU, whose reference takes every format. Needs no torch."""
    weights = weight_format(format)
    runs = arch is None or capability(arch) >= weights.activations.least_capability
    return format if runs else weights.wider_format


def for_its_card(w: Weight) -> Weight:
    from kgen.quant.validation import checked_plain
    from kgen.runtime.devices import gpu_for

    if weight_format(w.format).wider_format == w.format or not (gpu := gpu_for(w.device)):
        return w
    if (format := format_on(w.format, gpu.arch)) == w.format:
        return w

    def widened(expert: int) -> PlainWeight:
        plain = w._plain(expert)
        unsigned = plain.weights.code_dtype == "int8" and weight_format(format).code_dtype == "uint8"
        codes = plain.codes + (1 << format.bits - 1) if unsigned else plain.codes
        return checked_plain(format, codes, {"scales": plain.scales})

    return w._made(widened)
