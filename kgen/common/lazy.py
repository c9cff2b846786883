"""torch, imported at its first use. A format's module holds its arithmetic, yet describing one needs none."""

from typing import TYPE_CHECKING, Any


class _Torch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        import torch

        return getattr(torch, name)


if TYPE_CHECKING:
    import torch as torch
else:
    torch = _Torch()
