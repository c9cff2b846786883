"""Weight and activation formats, and their registry. Describing one needs no torch."""

from __future__ import annotations

import re
from typing import TypeVar

from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats.activations.base import ActivationFormat, FloatActivations
from kgen.formats.activations.e4m3 import E4m3Activations
from kgen.formats.activations.int8 import Int8Activations
from kgen.formats.format import Format
from kgen.formats.parts import SHARED, Part
from kgen.formats.registry import SCHEMES, class_of
from kgen.formats.weights import (
    binary,
    codebook,
    fp8,
    microscaled,
    signed,
    signed_groups,
    table,
    unsigned,
    w4afp8,
)
from kgen.formats.weights.base import WeightFormat
from kgen.formats.weights.grouped import GroupedFormat
from kgen.formats.weights.levels import LevelFormat

__all__ = [
    "SHARED",
    "ActivationFormat",
    "E4m3Activations",
    "FloatActivations",
    "Format",
    "GroupedFormat",
    "Int8Activations",
    "LevelFormat",
    "Part",
    "WeightFormat",
    "register_format",
]

Kind = TypeVar("Kind", bound=type[WeightFormat])

_WORD = re.compile(r"[a-z][a-z0-9_]*")  # these become parts of kernels' names, and of command lines


class Scheme:
    """Only for the first release's pickles of a Kernel, which hold one."""


def register_format(format: Kind) -> Kind:
    """Makes a subclass of `kgen.formats.WeightFormat` a scheme like any other. It works as a decorator."""
    if not (isinstance(format, type) and issubclass(format, WeightFormat)):
        raise ArgumentTypeError(f"format must be a subclass of kgen.formats.WeightFormat; got {format!r}")
    for needed in ("name", "bits", "decoder"):
        if not hasattr(format, needed):
            raise ArgumentError(f"format must set `{needed}`; {format.__name__} does not")
    values = [value for values in format.options.values() for value in values]
    for word in (
        format.name,
        *format.options,
        *(each for each in values if not isinstance(each, int | None)),
    ):
        if not (isinstance(word, str) and _WORD.fullmatch(word)):
            raise ArgumentError(f"a format's name and options must be lower-case words; got {word!r}")
    if format.bits not in range(1, 9):
        raise ArgumentError(f"a format's bits must be from 1 to 8; got {format.bits!r}")
    if (held := SCHEMES.setdefault(format.name, format)) is not format:
        raise ArgumentError(f"the scheme {format.name} is registered already, by {held.__module__}")
    return format


def weight_format(format: Format) -> WeightFormat:
    weights: WeightFormat = class_of(format.scheme).variant(format)(format)
    return weights


for _scheme in (
    codebook.W4A4,
    *(signed_groups.GroupedW2A8, signed_groups.GroupedW4A8, signed.W8A8, w4afp8.W4AFp8),
    *(binary.W1A16, unsigned.W2A16, unsigned.W3A16, unsigned.W4A16),
    *(unsigned.W5A16, unsigned.W6A16, unsigned.W7A16, unsigned.W8A16),
    *(fp8.Fp8, fp8.Fp8A16, microscaled.Mxfp8),
    *(microscaled.Mxfp4, microscaled.Nvfp4, table.Nf4, table.Fp4),
):
    register_format(_scheme)
