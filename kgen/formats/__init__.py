"""What a scheme is: its bit width, its decoder, its scale rule and its activations."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kgen.common.forks import cached_property
from kgen.errors import ArgumentError, ArgumentTypeError

SEGMENT_BYTES = 64  # the unit of the fragment contract: see docs/architecture.md
FP8_BLOCK = 128

MAX_K = (1 << 17) - 1  # K products of two int8 values cannot overflow an int32
MAX_N = 1 << 24
MAX_M = 1 << 24
MAX_EXPERTS = 2048


@dataclass(frozen=True)
class Scheme:
    bits: int
    decoder: str  # templates/decode/<decoder>.cuh
    scale_rule: str  # templates/scales/<scale_rule>.cuh
    activation: str  # "codebook", "int8", "e4m3", or "float" where activations stay as they are
    options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the default comes first
    levels: tuple[float, ...] = ()  # what the codes stand for, unless they are integers or e4m3

    @cached_property
    def grouped(self) -> bool:
        """Whether each weight row has scales of its own along K."""
        return "group_size" in self.options

    @property
    def zero_points(self) -> bool:
        return "symmetric" in self.options

    @cached_property
    def operand_bytes(self) -> int:
        """The size of one value as the tensor cores take it."""
        return 2 if self.activation == "float" else 1

    @cached_property
    def block_k(self) -> int:
        """The shortest run of a weight row that decodes on its own. Packed rows are padded to it."""
        return {2: 256, 3: 512}.get(self.bits, 128)

    @cached_property
    def block_bytes(self) -> int:
        return self.block_k * self.bits // 8

    @cached_property
    def fields(self) -> int:
        """The operand segments that one block decodes to."""
        return self.block_k * self.operand_bytes // SEGMENT_BYTES

    @cached_property
    def decoder_bytes(self) -> int:
        """The shared memory that the decoder keeps for itself: a multiple of 1024."""
        return 32 << 10 if self.decoder == "table" else 0

    def row_bytes(self, k: int) -> int:
        return ceil_div(k, self.block_k) * self.block_bytes


_ROTATION = {"block_size": (None, *(1 << bits for bits in range(17)))}
_GROUPS = {"group_size": (128, 32, 64, None), "symmetric": (False, True), "scale_bits": (16, 32)}
_FP8 = {
    "weight_scale": ("block", "row", "tensor"),
    "activation_scale": ("block", "token"),
    "ue8m0": (False, True),
}
_TABLE_GROUPS = {"group_size": (64, 32, 128)}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4 = tuple(level / 12 for level in (0, 0.0625, 8, 12, 4, 6, 2, 3))  # bitsandbytes', which is not E2M1
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def _signed(magnitudes: tuple[float, ...]) -> tuple[float, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


SCHEMES = {
    "w4a4": Scheme(4, "codebook", "norms", "codebook", _ROTATION),
    "w2a8": Scheme(2, "signed", "rows", "int8"),
    "w4a8": Scheme(4, "signed", "rows", "int8"),
    "w8a8": Scheme(8, "bytes", "rows", "int8"),
    **{f"w{bits}a16": Scheme(bits, "unsigned", "groups", "float", _GROUPS) for bits in (2, 3, 4, 8)},
    "fp8": Scheme(8, "bytes", "blocks", "e4m3", _FP8),
    "mxfp4": Scheme(4, "e2m1", "micro", "float", {"group_size": (32,)}, _signed(_E2M1)),
    "nvfp4": Scheme(4, "e2m1", "micro", "float", {"group_size": (16,)}, _signed(_E2M1)),
    "nf4": Scheme(4, "table", "groups", "float", _TABLE_GROUPS, _NF4),
    "fp4": Scheme(4, "table", "groups", "float", _TABLE_GROUPS, _signed(_FP4)),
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
    """The scale groups along one row, in a scheme that has them."""
    return ceil_div(k, format.group_size or k)


def group_bits(format: Format) -> int:
    """What one group's scale, with any zero point, takes in memory."""
    if scheme_of(format).scale_rule == "micro":
        return 8
    return 2 * int(format.scale_bits) if scheme_of(format).zero_points else 32


def hadamard_size(format: Format, k: int) -> int:
    """The size of a w4a4 rotation's blocks: by default the largest power of two that divides K."""
    size: int = format.block_size or k & -k
    if k % size:
        raise ArgumentError(f"block_size must divide K = {k}; got {size}")
    return size


def checked_experts(name: str, experts: Any, n: int) -> int:
    count = checked_size(name, experts, 1, MAX_EXPERTS)
    checked_size(f"{name} times N", count * n, 1, MAX_N)
    return count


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
