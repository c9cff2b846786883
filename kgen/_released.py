"""The modules that the first release's pickles of a Kernel or a spec name, which have since moved."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any


class Discarded:
    """Stands for an object that is worked out anew."""


def _moved() -> dict[str, type]:
    from kgen.kernel import Kernel
    from kgen.kernels.mainloops import MAINLOOPS
    from kgen.kernels.problem import Problem

    return {"Kernel": Kernel, "Layer": Problem, "Menu": Discarded} | {
        kind.__name__: kind for kind in MAINLOOPS.values()
    }


class _Former(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name[0].isupper() or name not in _moved():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return _moved()[name]


for _name in ("layer", "spec", "spec.mma", "spec.wgmma", "runtime.kernel", "runtime.select"):
    sys.modules[f"kgen.{_name}"] = _Former(f"kgen.{_name}")
