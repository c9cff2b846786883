"""Every measurement so far, a line each, so that tuning can resume."""

from __future__ import annotations

import hashlib
import json
import math
from collections import defaultdict
from pathlib import Path

import kgen

Key = tuple[str, int]  # a table's key for the layer, and M


def _templates_digest() -> str:
    files = sorted(path for path in (Path(kgen.__file__).parent / "templates").rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


class Journal:
    """Lines from another card or other templates stay in the file, but count for nothing."""

    def __init__(self, path: Path, card: str) -> None:
        self._path, self._setting = path, f"{card}, templates {_templates_digest()}"
        self.times: dict[Key, dict[str, float]] = defaultdict(dict)
        text = path.read_text(errors="replace") if path.exists() else ""
        for line in text.splitlines():
            try:
                setting, layer, m, tiling, microseconds = json.loads(line)
            except (TypeError, ValueError):
                continue  # cut short by whatever ended the last run
            if setting == self._setting:
                self.times[layer, m][tiling] = microseconds or math.inf
        with path.open("a") as file:
            file.write("\n" if text and not text.endswith("\n") else "")

    def note(self, key: Key, tiling: str, microseconds: float | None) -> None:
        """None marks an attempt. If nothing follows it, the kernel failed and is not tried again."""
        self.times[key][tiling] = microseconds or math.inf
        with self._path.open("a") as file:
            file.write(json.dumps([self._setting, *key, tiling, microseconds]) + "\n")

    def best(self, key: Key) -> str | None:
        timed = {tiling: time for tiling, time in self.times[key].items() if time < math.inf}
        return min(timed, key=timed.__getitem__, default=None)
