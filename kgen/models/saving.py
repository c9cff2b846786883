"""Marks a folder while a model is saved to it, since transformers overwrites an older save file by file."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Any

UNFINISHED = "kgen_unfinished_save"


class _MarksSaves:
    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        marker = Path(save_directory, UNFINISHED)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        marker.unlink(missing_ok=True)
        return result

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        usual = super().__reduce_ex__(2)
        return _blank, (type(self).__bases__[1],), *usual[2:]  # pickle cannot find the subclass by name


def mark_saves(model: Any) -> None:
    """By a subclass: a method on the instance is a reference cycle, and `del model` would free no memory."""
    if hasattr(type(model), "save_pretrained") and not isinstance(model, _MarksSaves):
        model.__class__ = _marking(model.__class__)


@cache
def _marking(kind: type) -> type:
    """transformers looks classes up by their names and modules, so those stay."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (_MarksSaves, kind), names)


def _blank(kind: type) -> object:
    return object.__new__(_marking(kind))
