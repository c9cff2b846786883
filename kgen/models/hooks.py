"""What has been attached to one module, and would be lost if another took its place."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch


def attachment(module: torch.nn.Module) -> str | None:
    """In words, the first thing that may change what a call of the module does."""
    # accelerate leaves the class's own forward on the instance when it removes its hook.
    if module.forward != MethodType(type(module).forward, module):
        return "a forward set on the instance (as accelerate's device_map sets)"
    if module._forward_pre_hooks:
        return "a forward pre-hook"
    return "a forward hook" if len(module._forward_hooks) > len(recorders(module)) else None


def recorders(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The hooks by which transformers collects outputs, such as a router's. They suit any module."""
    hooks = module._forward_hooks.values()
    return [
        hook for hook in hooks if getattr(hook, "__module__", "") == "transformers.utils.output_capturing"
    ]


def is_watched(module: torch.nn.Module) -> bool:
    """Whether anything but its class would notice a call of it. Quick enough for every call."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)
