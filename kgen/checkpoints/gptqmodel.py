"""The settings that GPTQModel gives its GPTQ, AWQ and FP8 files alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kgen.checkpoints.method import Layout, UniformMethod
from kgen.checkpoints.settings import Settings


class DynamicMethod(UniformMethod):
    """The config's `dynamic` excludes layers, or overrides their settings, by regular expression."""

    def __init__(self, settings: Settings, layout_of: Callable[[Settings], Layout]) -> None:
        def checked_layout(own: Settings) -> Layout:
            own.refuse("adapter", "kgen would leave the adapter out")
            own.refuse("rotation", "kgen would leave the rotation out")
            own.choice("method", [method], method)
            return layout_of(own)

        method = settings.get("quant_method", str).lower()
        usual, dynamic = checked_layout(settings), settings.inner("dynamic")
        self._excluded, self._overrides = [], []
        shared = {key: value for key, value in settings.values.items() if key != "dynamic"}
        for text in settings.get("dynamic", dict, {}):
            if text.startswith("-:"):
                self._excluded.append(dynamic.pattern(text[2:]))
            else:
                changed = dynamic.inner(text)
                layout = checked_layout(Settings(shared | changed.values, changed.path))
                self._overrides.append((dynamic.pattern(text.removeprefix("+:")), layout))
        self.layouts = [usual, *(layout for _, layout in self._overrides)]

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        usual = super().layout(name, classes)
        if usual is None or any(pattern.match(name) for pattern in self._excluded):
            return None
        return next((layout for pattern, layout in self._overrides if pattern.match(name)), usual)
