"""What experts' Weights need before they can be one stack. None of it changes a weight's values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kgen.errors import ArgumentError
from kgen.formats.parts import ALL_ROWS, SHARED
from kgen.weight import Weight

_INPUT_SCALE = "input_scale"


def with_rows(w: Weight, rows: torch.Tensor) -> Weight:
    plain = w._plain()
    if any(part.rows not in (1, SHARED, ALL_ROWS) for part in plain.parts.values()):
        raise ArgumentError(
            f"its rows must be reordered, so they cannot share blocks of scales; got {w.format}"
        )
    parts = {name: plain.tensors[name][rows] for name, part in plain.parts.items() if part.rows == 1}
    codes = plain.codes.view(torch.uint8)[rows].view(plain.codes.dtype)
    return Weight._from_plain(plain.replaced(None, codes=codes, **parts))


def gate_first(matrix: Any) -> Any:
    """A Weight, floats or a bias, whose gate's rows alternate with the up projection's."""
    rows = torch.arange(matrix.shape[0], device=matrix.device).view(-1, 2).T.flatten()
    return with_rows(matrix, rows) if isinstance(matrix, Weight) else matrix[rows]


def with_one_input_scale(weights: Sequence[Weight]) -> Sequence[Weight]:
    """The experts take one quantized input, and the largest of their static scales clips no expert's."""
    scales = [w._tensors.get(_INPUT_SCALE) for w in weights]
    if any(each is None for each in scales):
        return weights
    largest = max((each for each in scales if each is not None), key=float)
    return [w.with_tensors(w.tensors | {_INPUT_SCALE: largest}) for w in weights]
