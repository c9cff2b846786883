"""Finds the layers whose `.weight` a model's own code uses, from the bytecode of its classes."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from types import CodeType
from typing import Any

import torch

_BUILDING = re.compile(
    r"(^|_)(init|initialize|reset|resized?|tie|prune|(un)?fuse|load|from)(_|$)"
)  # methods that no call runs
_FRAMEWORK_BASES = (
    "torch.nn.modules.module",
    "transformers.modeling_utils",
    "diffusers.models.modeling_utils",
)
_ANY_LAYER = "*"
_ASIDES = ("EXTENDED_ARG", "TO_BOOL")


class Use(IntEnum):
    NONE = 0
    UNNAMED = 1  # some layer's, through a variable, so perhaps this one's
    READ = 2
    WRITTEN = 3


def use_of(model: torch.nn.Module, name: str) -> Use:
    *path, leaf = name.split(".")
    owners: list[Any] = [model]
    for step in path:
        owners.append(getattr(owners[-1], step))
    keys = _ANY_LAYER, leaf, ".".join([*path[-1:], leaf])
    return max(_uses(owner.__class__).get(key, Use.NONE) for owner in owners for key in keys)


@cache
def _uses(kind: type) -> dict[str, Use]:
    """By the last one or two parts of a layer's name."""
    uses: dict[str, Use] = {}
    bases = [each for each in kind.__mro__ if issubclass(each, torch.nn.Module)]
    for base in (each for each in bases if each.__module__ not in _FRAMEWORK_BASES):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if inspect.isfunction(function) and not _BUILDING.search(name):
                for layer, use in _uses_in(getattr(inspect.unwrap(function), "__code__", function.__code__)):
                    uses[layer] = max(use, uses.get(layer, use))
    return uses


def _uses_in(code: CodeType) -> Iterator[tuple[str, Use]]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _uses_in(inner)
    if "weight" not in code.co_names:
        return
    steps = [each for each in dis.get_instructions(code) if each.opname not in _ASIDES or each.is_jump_target]
    training = False  # whether this step runs only under `if self.training`, which kgen's layers do not serve
    for earlier, before, step, after in zip([steps[0], *steps], steps, steps[1:], steps[2:]):
        asks = (before.opname, before.argval) == ("LOAD_ATTR", "training") and step.opname.endswith(
            "IF_FALSE"
        )
        training = (training or asks) and not step.is_jump_target
        if (step.opname, step.argval) != ("LOAD_ATTR", "weight"):
            continue
        if before.opname == "LOAD_ATTR":
            method = after.argval if after.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
            yield before.argval, Use.READ
            if not training and (after.opname == "STORE_ATTR" or writes(method)):
                yield f"{earlier.argval}." * (earlier.opname == "LOAD_ATTR") + before.argval, Use.WRITTEN
        elif (before.argval[-1] if isinstance(before.argval, tuple) else before.argval) != "self":
            yield _ANY_LAYER, Use.UNNAMED


def writes(attribute: str) -> bool:
    """Whether this attribute of a tensor is a way to change it."""
    return attribute in ("data", "__setitem__") or (attribute.endswith("_") and not attribute.endswith("__"))
