"""Lets a pickled model run under a later transformers, whose modules set attributes that it lacks."""

from __future__ import annotations

from contextlib import suppress
from importlib.metadata import version

import torch


def transformers_version() -> str | None:
    with suppress(ImportError):
        return version("transformers")
    return None


def revive(module: torch.nn.Module) -> None:
    """Adds what today's `__init__` sets. Attention and MLP blocks keep the arguments that it takes."""
    kind = type(module)
    if not kind.__module__.startswith("transformers."):
        return
    arguments = {name: vars(module)[name] for name in ("config", "layer_idx") if name in vars(module)}
    with suppress(TypeError), torch.device("meta"):  # one that takes others stays as it is
        for name, value in vars(kind(**arguments)).items():
            vars(module).setdefault(name, value)
