"""What a scheme is: its bit width, its decoder, its scale rule and its activations."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kgen.errors import ArgumentError, ArgumentTypeError

SEGMENT_BYTES = 64  # the unit of the fragment contract: see docs/architecture.md
FP8_BLOCK = 128

MAX_K = (1 << 17) - 1  # K products of two int8 values cannot overflow an int32
MAX_N = 1 << 24
MAX_M = 1 << 24


@dataclass(frozen=True)
class Scheme:
    bits: int
    decoder: str  # templates/decode/<decoder>.cuh
    scale_rule: str  # templates/scales/<scale_rule>.cuh
    activation: str  # "codebook", "int8", "e4m3", or "float" where activations stay as they are
    options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the default comes first

    @property
    def operand_bytes(self) -> int:
        """The size of one value as the tensor cores take it."""
        return 2 if self.activation == "float" else 1

    @property
    def block_k(self) -> int:
        """The shortest run of a weight row that decodes on its own. Packed rows are padded to it."""
        return {2: 256, 3: 512}.get(self.bits, 128)

    @property
    def block_bytes(self) -> int:
        return self.block_k * self.bits // 8

    @property
    def fields(self) -> int:
        """The operand segments that one block decodes to."""
        return self.block_k * self.operand_bytes // SEGMENT_BYTES

    def row_bytes(self, k: int) -> int:
        return ceil_div(k, self.block_k) * self.block_bytes


_ROTATION = {"block_size": (None, *(1 << bits for bits in range(17)))}
_GROUPS = {"group_size": (128, 32, 64, None), "symmetric": (False, True), "scale_bits": (16, 32)}
_FP8 = {
    "weight_scale": ("block", "row", "tensor"),
    "activation_scale": ("block", "token"),
    "ue8m0": (False, True),
}

SCHEMES = {
    "w4a4": Scheme(4, "codebook", "norms", "codebook", _ROTATION),
    "w2a8": Scheme(2, "signed", "rows", "int8"),
    "w4a8": Scheme(4, "signed", "rows", "int8"),
    "w8a8": Scheme(8, "bytes", "rows", "int8"),
    **{f"w{bits}a16": Scheme(bits, "unsigned", "groups", "float", _GROUPS) for bits in (2, 3, 4, 8)},
    "fp8": Scheme(8, "bytes", "blocks", "e4m3", _FP8),
}


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """A scheme with its options, which read as attributes: `Format("w4a16", group_size=64)`."""

    scheme: str
    _options: tuple[tuple[str, Any], ...]

    def __init__(self, scheme: str, **options: Any) -> None:
        if not isinstance(scheme, str):
            raise ArgumentTypeError(f"format must be a scheme's name or a kgen.Format; got {scheme!r}")
        if scheme not in SCHEMES:
            raise ArgumentError(f"scheme must be one of {', '.join(SCHEMES)}; got {scheme!r}")
        known = SCHEMES[scheme].options
        for name in options.keys() - known.keys():
            offered = f"its options are {', '.join(known)}" if known else "it has none"
            raise ArgumentError(f"{scheme} has no option {name!r}: {offered}")
        if options.get("group_size") == -1:  # how checkpoints spell a whole row
            options["group_size"] = None
        chosen = tuple(
            (name, _choice(name, options.get(name, values[0]), values)) for name, values in known.items()
        )
        object.__setattr__(self, "scheme", scheme)
        object.__setattr__(self, "_options", chosen)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self._options)

    @property
    def bits(self) -> int:
        return SCHEMES[self.scheme].bits

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self.options:
            return self.options[name]
        raise AttributeError(f"this Format has no attribute {name!r}")

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in changed_options(self).items())
        return f"Format({', '.join([repr(self.scheme), *changed])})"


def _choice(name: str, value: object, values: tuple[Any, ...]) -> Any:
    # The table's own object is kept, so nothing a caller made can reach a template.
    for known in values:
        if type(known) is type(value) and known == value:
            return known
    raise ArgumentError(f"{name} must be one of {', '.join(map(repr, values))}; got {value!r}")


def as_format(format: str | Format, **options: Any) -> Format:
    if not isinstance(format, Format):
        return Format(format, **options)
    return Format(format.scheme, **(format.options | options)) if options else format


def scheme_of(format: Format) -> Scheme:
    return SCHEMES[format.scheme]


def changed_options(format: Format) -> dict[str, Any]:
    """The options that differ from their defaults."""
    known = scheme_of(format).options
    return {name: value for name, value in format.options.items() if value != known[name][0]}


def group_count(format: Format, k: int) -> int:
    """The scale groups along one row of a wNa16 weight."""
    return ceil_div(k, format.group_size or k)


def hadamard_size(format: Format, k: int) -> int:
    """The size of a w4a4 rotation's blocks: by default the largest power of two that divides K."""
    size: int = format.block_size or k & -k
    if k % size:
        raise ArgumentError(f"block_size must divide K = {k}; got {size}")
    return size


def checked_size(name: str, value: Any, least: int, most: int) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        size = None
    if size is None or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be an integer; got {value!r}")
    if not least <= size <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}; got {value}")
    return size


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
