"""gpt-oss's files, whose method is called mxfp4. Only the experts are quantized."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgen.checkpoints import known_settings
from kgen.checkpoints.method import Layout, UniformMethod
from kgen.checkpoints.settings import NameList, Settings, is_routed_expert
from kgen.formats import Format

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class _BlocksLayout(Layout):
    def weight(self, stored: Stored) -> Weight:
        """A stack of experts, if the tensors hold one and the caller expects no single matrix."""
        stacked = stored.dims("blocks") == 4 and not stored.shape
        blocks = stored.take("blocks", "uint8", *[None] * (2 + stacked), self.format.group_size // 2)
        scales = stored.take("scales", "e8m0", *blocks.shape[:-1])

        def matrix(pairs: torch.Tensor, scales: torch.Tensor) -> Weight:
            codes = stored.fields(pairs.flatten(1), 4, 2 * pairs[0].numel())
            return stored.weight(self.format, codes, scales)

        return stored.stack(map(matrix, blocks, scales)) if stacked else matrix(blocks, scales)


class GptOss(UniformMethod):
    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown(known_settings.GPT_OSS)
        self.layouts = [_BlocksLayout(Format("mxfp4"))]
        self._skipped = NameList(settings.names("modules_to_not_convert"))

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        return super().layout(name, classes) if is_routed_expert(name) else None

    def layout_shown_by(self, stored: Stored) -> Layout | None:
        return self.layouts[0] if "blocks" in stored else None
