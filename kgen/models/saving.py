"""Marks a folder while a model is saved to it, since transformers overwrites an older save file by file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from kgen.models.extension import Extension

UNFINISHED = "kgen_unfinished_save"


class _MarksSaves(Extension):
    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        marker = Path(save_directory, UNFINISHED)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        marker.unlink(missing_ok=True)
        return result


def mark_saves(model: Any) -> None:
    if hasattr(type(model), "save_pretrained"):
        _MarksSaves.apply_to(model)
