"""The tiles that Microsoft's BitNet converter writes for its GPU kernel. They come with no config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgen.checkpoints.method import Layout, UniformMethod
from kgen.errors import ArgumentError
from kgen.formats import Format

if TYPE_CHECKING:
    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class TiledLayout(Layout):
    def weight(self, stored: Stored) -> Weight:
        if not (stored.holds("weight", "int8") and "weight_scale" in stored):
            raise ArgumentError(
                "the config is empty, which fits only BitNet's GPU layout (an int8 weight and weight_scale): "
                "pass the file's quantization_config"
            )
        packed, scales = stored.take("weight", "int8", None, None), stored.take("weight_scale", "float", 4)
        n, k = len(packed), 4 * packed.shape[1]
        if n % 16 or k % 32:
            raise ArgumentError(f"weight must be whole tiles of 16 by 32; got N = {n} and K = {k}")
        rows = scales.long().new_tensor(_part_rows(scales.tolist(), n, k))
        by_row = scales[: len(rows)].repeat_interleave(rows)
        return stored.weight(self.format, stored.from_tiles(packed), by_row)


def _part_rows(scales: list[float], n: int, k: int) -> list[int]:
    """Fused layers have a scale for each part, and zeros after those."""
    used = [scale != 0 for scale in scales]
    if used == [True, False, False, False]:
        return [n]
    if used == [True, True, False, False]:
        return [n // 2] * 2
    if used == [True, True, True, False] and n > k:  # q is square, and k and v are alike
        return [k, (n - k) // 2, (n - k) // 2]
    raise ArgumentError(
        f"weight_scale must be one or two scales and then zeros, or three for a fused q, k and v with N > K; "
        f"got {scales} with N = {n} and K = {k}"
    )


class BitnetGpu(UniformMethod):
    def __init__(self) -> None:
        self.layouts = [TiledLayout(Format("w2a8"))]
