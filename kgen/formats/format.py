"""A scheme's name with its options: how users name a weight format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats.registry import class_of


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """A scheme with its options, which read as attributes: `Format("w4a16", group_size=64)`."""

    scheme: str
    _options: tuple[tuple[str, Any], ...]

    def __init__(self, scheme: str, **options: Any) -> None:
        if not isinstance(scheme, str):
            raise ArgumentTypeError(f"format must be a scheme's name or a kgen.Format; got {scheme!r}")
        known = class_of(scheme).options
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
        return int(class_of(self.scheme).bits)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self.options:
            return self.options[name]
        raise AttributeError(f"this Format has no attribute {name!r}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle lacks the options that its scheme has gained since."""
        vars(self).update(vars(Format(state["scheme"], **dict(state["_options"]))))

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in changed_options(self).items())
        return f"Format({', '.join([repr(self.scheme), *changed])})"


Format.__module__ = "kgen.formats"  # the name that pickles hold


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


def changed_options(format: Format) -> dict[str, Any]:
    """The options that differ from their defaults."""
    known = class_of(format.scheme).options
    return {name: value for name, value in format.options.items() if value != known[name][0]}
