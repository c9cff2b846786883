"""Typed access to a quantization_config, and the ways in which configs name layers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any, TypeVar

from kgen.checkpoints.pattern import Pattern
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.registry import SCHEMES

T = TypeVar("T")
HEAD = "lm_head"

_REQUIRED: Any = object()
_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", dict: "an object"}


class Settings:
    """One JSON object. Writers leave unused keys null or out, so both mean the same here."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, Mapping):
            raise ArgumentError(f"{path} must be an object; got {values!r:.60}")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.path = path

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        if key not in self.values:
            if default is _REQUIRED:
                raise ArgumentError(f"{self.path} has no {key!r}")
            return default
        value = self.values[key]
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is int):
            raise ArgumentError(f"{self.path}.{key} must be {_KINDS[kind]}; got {value!r:.60}")
        return value

    def choice(self, key: str, known: Sequence[T], default: T = _REQUIRED) -> T:
        """Words are matched in any case, since writers spell both "GEMM" and "gemm"."""
        value: Any = self.get(key, type(known[0]), default)
        value = value.lower() if isinstance(value, str) else value
        if value not in known:
            raise self.unsupported(key, f"kgen reads {', '.join(map(repr, known))}")
        return known[known.index(value)]

    def synonyms(self, keys: Sequence[str], known: Sequence[str]) -> str:
        """A choice that goes by several keys. With none of them it is the first that is known."""
        found = {key: self.choice(key, known) for key in keys if key in self.values}
        if len(set(found.values())) > 1:
            raise ArgumentError(f"{self.path} contradicts itself: {found}")
        return next(iter(found.values()), known[0])

    def names(self, key: str) -> list[str]:
        """A list of names, with any inner lists flattened."""
        listed = self.values.get(key, [])
        if isinstance(listed, list | tuple):
            flat = [name for each in listed for name in (each if isinstance(each, list | tuple) else [each])]
            if all(isinstance(name, str) for name in flat):
                return flat
        raise ArgumentError(f"{self.path}.{key} must be a list of names; got {listed!r:.60}")

    def inner(self, key: str) -> Settings:
        return Settings(self.values.get(key, {}), f"{self.path}.{key}")

    def pattern(self, text: str) -> Pattern:
        return Pattern(text, self.path)

    def refuse(self, key: str, why: str) -> None:
        if self.values.get(key):
            raise self.unsupported(key, why)

    def refuse_unknown(self, known: Collection[str]) -> None:
        where = f"of {self.values['quant_method']}" if "quant_method" in self.values else "here"
        for key, value in self.values.items():
            if key not in known and value not in ([], {}):
                raise self.unsupported(
                    key, f"kgen does not know this setting {where}. Remove it if the tensors mean the same"
                )

    def unsupported(self, key: str, why: str) -> ArgumentError:
        return ArgumentError(f"{self.path}.{key} = {self.values.get(key)!r:.80} is not supported: {why}")


def grouped_format(settings: Settings, bits: int, symmetric: bool) -> tuple[Format, int | None]:
    """The wNa16 format, and the file's own group size. Groups wider than kgen's repeat their scales."""
    scheme, stored = f"w{bits}a16", settings.get("group_size", int)
    if stored == -1:
        return Format(scheme, group_size=None, symmetric=symmetric), None
    sizes = [size for size in SCHEMES[scheme].options["group_size"] if size and stored % size == 0]
    if stored < 1 or not sizes:
        raise settings.unsupported("group_size", "it must be -1 or a multiple of 32")
    return Format(scheme, group_size=max(sizes), symmetric=symmetric), stored


def against_tokens(format: Format, kind: str) -> Format:
    """What holds a wNa16 format's weights for 8-bit tokens, "int" or "float", or else that format."""
    scheme = f"w{format.bits}{'a8' if kind == 'int' else 'afp8'}"
    plainest = {"group_size": None, "symmetric": True}
    wanted = {name: format.options[name] for name in plainest if format.options[name] != plainest[name]}
    offered = SCHEMES[scheme].options if scheme in SCHEMES else None
    if offered is None or any(value not in offered.get(name, ()) for name, value in wanted.items()):
        return format
    return Format(scheme, **{name: format.options[name] for name in plainest if name in offered})


def usually_skipped(settings: Settings) -> list[str]:
    """What stays in floats where a config lists nothing."""
    return [] if settings.get("lm_head", bool, False) else [HEAD]


def is_routed_expert(name: str) -> bool:
    return "experts" in name.split(".")


class NameList:
    """Holds a name if an entry is a run of its dotted parts: "mlp.gate" is not in "mlp.gate_proj"."""

    def __init__(self, entries: Iterable[str]) -> None:
        # A list may name a module of every layer, so only its globs are tried one by one.
        self._runs = {entry.strip(".") for entry in entries}
        self._globs = [f"*.{entry}.*" for entry in self._runs if any(mark in entry for mark in "*?[")]

    def __contains__(self, name: str) -> bool:
        listed = not self._runs.isdisjoint(runs_of(name))
        return listed or any(fnmatchcase(f".{name}.", glob) for glob in self._globs)


def runs_of(name: str) -> list[str]:
    """Each run of a name's dotted parts."""
    parts = name.split(".")
    return [".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2)]


def closest_entry(entries: Collection[str], name: str) -> str | None:
    """The longest key that is a run of the name's dotted parts."""
    return max((run for run in runs_of(name) if run in entries), key=len, default=None)
