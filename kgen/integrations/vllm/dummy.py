"""Random matrices for --load-format dummy, laid out as the checkpoint's would be."""

from __future__ import annotations

import torch

from kgen.checkpoints.method import Layout
from kgen.checkpoints.widening import for_its_card
from kgen.integrations.vllm.checkpoint import Matrix
from kgen.ops.quantize import quantize
from kgen.weight import Weight


def random_matrix(n: int, k: int, layout: Layout | None, device: torch.device) -> Matrix:
    floats = torch.randn(n, k, device=device, generator=torch.Generator(device).manual_seed(n))
    floats /= 10 * k**0.5  # so that no depth of layers overflows
    if layout is None:
        return floats
    w = for_its_card(quantize(floats, layout.format_at(k)))
    if not layout.reorders:
        return w
    groups = (torch.arange(k, dtype=torch.int32, device=device) // w.format.group_size).roll(1)
    return Weight._from_plain(w._plain().replaced(g_idx=groups))
