"""A regular expression from a config, which cannot hang its reader."""

from __future__ import annotations

from math import prod

import regex  # type: ignore[import-untyped]

from kgen.errors import ArgumentError

_MAX_SECONDS = 0.25  # of one match; a real one takes microseconds
_MAX_COPIES = 1 << 16


class Pattern:
    def __init__(self, text: str, source: str) -> None:
        self._named = f"the regular expression {text!r:.100} in {source}"
        # Compiling has no timeout, and it copies what must be repeated. At worst, all repeats are nested.
        counts = [max(int(count), 1) for count in regex.findall(r"\{(\d{1,18})", text)]
        if prod(counts) << len(regex.findall(r"\)\s*\+", text)) > _MAX_COPIES:
            raise ArgumentError(f"{self._named} must have repeats that multiply to at most {_MAX_COPIES}")
        try:
            self._compiled = regex.compile(text)
        except (regex.error, RecursionError, ValueError) as error:
            raise ArgumentError(f"{source} has a broken regular expression {text!r:.100}: {error}") from error

    def match(self, name: str) -> bool:
        try:  # with the GIL held, lest other threads' turns count against the timeout
            return self._compiled.match(name, concurrent=False, timeout=_MAX_SECONDS) is not None
        except TimeoutError as error:
            raise ArgumentError(
                f"{self._named} must match within {_MAX_SECONDS} s; it took longer on {name!r}"
            ) from error
