"""Importing this registers kgen's quantizer with transformers, for its Auto classes to use."""

from importlib import import_module

from kgen.errors import DependencyError
from kgen.integrations import peft_watch as _peft_watch  # noqa: F401

try:
    # The package swaps its own module for another. An import statement that waited for another thread's
    # import would give the discarded one.
    import_module("transformers")
    from kgen.integrations.transformers import quantizer as _quantizer  # noqa: F401
    from kgen.integrations.transformers.config import KgenConfig
except ImportError as error:
    raise DependencyError(
        f"kgen.from_pretrained needs transformers 5.17 or later, which pip installs with kgen's "
        f"'transformers' extra ({error})"
    ) from error

__all__ = ["KgenConfig"]
