"""Keeps a forked child from inheriting a lock that a thread of its parent held."""

from __future__ import annotations

import logging  # noqa: F401
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

# Before a fork, later hooks run first. This one must, since logging's and the pools' take locks that a
# thread may need in order to finish.
with suppress(RuntimeError):  # once the main thread has ended
    import concurrent.futures.thread  # noqa: F401

T = TypeVar("T")

_PATIENCE_SECONDS = 10.0  # a kernel compiles in about one


class cached_property(Generic[T]):
    """As functools has it from Python 3.12. Before that, all instances shared one lock."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class _Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: Counter[int] = Counter()  # by thread
        self._forks = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """A fork waits for this block. Imports, Jinja and NVRTC all take locks that kgen cannot reset."""
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._inside[thread] or not self._forks)
            self._inside[thread] += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= Counter([thread])
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._inside.keys() <= {threading.get_ident()}, _PATIENCE_SECONDS)

    def in_parent(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def in_child(self) -> None:
        self._changed, self._inside, self._forks = threading.Condition(), Counter(), 0


_gate = _Gate()
delaying_forks = _gate.held
os.register_at_fork(before=_gate.before_fork, after_in_parent=_gate.in_parent, after_in_child=_gate.in_child)
