"""Formats and shapes as command lines and manifests spell them. Needs no torch."""

from __future__ import annotations

import re
from typing import Any

from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.format import changed_options

Shape = tuple[int, ...]  # (N, K), or (E, N, K)

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_format(text: str) -> Format:
    """A format from its spelling on a command line: w4a16, or w4a16:group_size=64,symmetric=true."""
    scheme, _, listed = text.lower().partition(":")
    options: dict[str, Any] = {}
    for pair in filter(str.strip, listed.split(",")):
        name, equals, value = map(str.strip, pair.partition("="))
        if not equals or name in (*options, "self", "scheme"):
            raise ArgumentError(f"a scheme's options go once each, as in w4a16:group_size=64; got {text!r}")
        options[name] = int(value) if re.fullmatch(r"-?[0-9]{1,9}", value) else _WORDS.get(value, value)
    return Format(scheme.strip(), **options)


def spell_format(format: Format) -> str:
    options = ",".join(f"{name}={value}" for name, value in changed_options(format).items())
    return f"{format.scheme}:{options.lower()}" if options else format.scheme


def parse_shape(text: str) -> Shape:
    sizes = re.split("[xX×*]", text)
    if len(sizes) in (2, 3) and all(re.fullmatch(r"\s*[0-9]{1,12}\s*", size) for size in sizes):
        return tuple(map(int, sizes))
    raise ArgumentError(f"--shape must be NxK, such as 4096x14336, or ExNxK; got {text!r}")
