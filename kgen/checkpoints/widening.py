"""The format that a file's weights take on a card.

One that lacks the tensor cores which the file asks for gets the same weights against 16-bit tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kgen.common.environment import switch
from kgen.formats import Format, weight_format
from kgen.formats.format import as_format
from kgen.jit.program import capability

if TYPE_CHECKING:
    from kgen.quant.plain import PlainWeight
    from kgen.weight import Weight


def format_on(format: Format, arch: str | None) -> Format:
    """None is the CPU, whose reference takes every format. Needs no torch."""
    weights = weight_format(format)
    if arch is None:
        return format
    if capability(arch) < weights.activations.least_capability:
        return weights.wider_format
    offered = "fast_accum" in format.options and weights.activations.quantized
    return as_format(format, fast_accum=True) if offered and switch("KGEN_FAST_ACCUM", False) else format


def for_its_card(w: Weight) -> Weight:
    from kgen.quant.validation import checked_plain
    from kgen.runtime.devices import gpu_for

    if weight_format(w.format).wider_format == w.format or not (gpu := gpu_for(w.device)):
        return w
    if (format := format_on(w.format, gpu.arch)) == w.format:
        return w

    def moved(expert: int) -> PlainWeight:
        plain, weights = w._plain(expert), weight_format(format)
        unsigned = plain.weights.code_dtype == "int8" and weights.code_dtype == "uint8"
        codes = plain.codes + (1 << format.bits - 1) if unsigned else plain.codes
        kept = plain.tensors.keys() & weights.all_parts(1, 1)
        return checked_plain(format, codes, {name: plain.tensors[name] for name in kept})

    return w._made(moved)
