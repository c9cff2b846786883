"""The same weights against 16-bit tokens, for a card that lacks the tensor cores which a file asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kgen.formats import Format, weight_format
from kgen.jit.program import capability

if TYPE_CHECKING:
    from kgen.quant.plain import PlainWeight
    from kgen.weight import Weight

_WIDER = {
    "fp8": lambda format: Format("fp8a16", weight_scale=format.weight_scale),
    "w4afp8": lambda format: Format("w4a16", group_size=format.group_size, symmetric=True),
    "mxfp4": lambda format: Format("mxfp4"),
}


def format_on(format: Format, arch: str | None) -> Format:
    """None is the CPU, whose reference takes every format. Needs no torch."""
    if arch is None or capability(arch) >= weight_format(format).activations.least_capability:
        return format
    return _WIDER[format.scheme](format) if format.scheme in _WIDER else format


def for_its_card(w: Weight) -> Weight:
    from kgen.quant.validation import checked_plain
    from kgen.runtime.devices import gpu_for

    if w.format.scheme not in _WIDER or not (gpu := gpu_for(w.device)):
        return w
    if (format := format_on(w.format, gpu.arch)) == w.format:
        return w

    def widened(expert: int) -> PlainWeight:
        plain = w._plain(expert)
        signed = plain.weights.code_dtype == "int8"
        codes = plain.codes + (1 << format.bits - 1) if signed else plain.codes
        return checked_plain(format, codes, {"scales": plain.scales})

    return w._made(widened)
