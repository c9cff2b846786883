"""Importing this joins peft once the program imports it, which takes seconds that few programs need."""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kgen.errors import DependencyError


def _join() -> None:
    with suppress(DependencyError):  # a release that is too old still serves float models
        import kgen.integrations.peft  # noqa: F401


class _Finder:
    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != "peft":
            return None
        specs = (each.find_spec(name, *args) for each in sys.meta_path if not isinstance(each, _Finder))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_join(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # an archive's modules share one loader
                    _join()

            spec.loader.exec_module = run_and_join
        return spec


if "peft" in sys.modules:
    _join()
else:
    sys.meta_path.insert(0, _Finder())
