"""kgen's exceptions. Each derives from `KgenError` and from the built-in that fits."""

from collections.abc import Iterator
from contextlib import contextmanager


class KgenError(Exception):
    """The base of every error that kgen raises on purpose."""


class ArgumentError(KgenError, ValueError):
    """An argument has a wrong value, shape or device."""


class ArgumentTypeError(KgenError, TypeError):
    """An argument has a wrong type or dtype."""


class CompileError(KgenError, RuntimeError):
    """NVRTC is missing, or it rejected a kernel."""


class DeviceError(KgenError, RuntimeError):
    """The GPU cannot do what was asked, or the driver reported a failure."""


class CacheMissError(KgenError, RuntimeError):
    """A kernel is in no cache, and KGEN_NO_COMPILE forbids compiling it."""


class GradientError(KgenError, RuntimeError):
    """A gradient was asked for through one of kgen's layers, which are for inference."""


class DependencyError(KgenError, ImportError):
    """An optional package is missing, or too old."""


@contextmanager
def naming_layer(name: str | None) -> Iterator[None]:
    try:
        yield
    except KgenError as error:
        if name is not None:
            error.args = (f"layer {name}: {error}",)
        raise
