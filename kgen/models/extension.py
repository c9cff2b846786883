"""Overrides methods of one object whose class is somebody else's.

It takes a subclass: a method on the instance is a reference cycle, and `del model` would then free no memory.
"""

from __future__ import annotations

from functools import cache
from typing import Any


class Extension:
    """Its subclasses hold the methods. Pickles name them."""

    @classmethod
    def apply_to(cls: Any, target: Any) -> None:
        if not isinstance(target, cls):
            target.__class__ = _extended(cls, target.__class__)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        usual = super().__reduce_ex__(2)
        return _blank, type(self).__bases__, *usual[2:]  # pickle cannot find the subclass by name


@cache
def _extended(extension: type, kind: type) -> type:
    """transformers looks classes up by their names and modules, so those stay."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (extension, kind), names)


def _blank(extension: type, kind: type) -> object:
    return object.__new__(_extended(extension, kind))
