"""MXFP4, NVFP4 and MXFP8 with row-major codes and scales, as compressed-tensors and ModelOpt store them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgen.checkpoints.method import Layout
from kgen.common.sizes import ceil_div
from kgen.formats import weight_format

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class MicroscaledLayout(Layout):
    codes_name: str = "weight"
    static: bool = False
    act_order: bool = False

    @property
    def reorders(self) -> bool:
        return self.act_order

    def weight(self, stored: Stored) -> Weight:
        if self.format.bits == 8:
            codes = stored.take(self.codes_name, "e4m3", None, None)
        else:
            pairs = stored.take(self.codes_name, "uint8", None, None)
            codes = stored.fields(pairs, 4, 2 * pairs.shape[1])
        (n, k), size = codes.shape, self.format.group_size
        has_global = "global_scale" in weight_format(self.format).parts(n, k)
        name = stored.first_of("weight_scale", "weight_scale_inv")  # MiniMax's name for the same bytes
        scales = stored.take(name, "e4m3" if has_global else "e8m0", n, ceil_div(k, size))
        stored.pass_over("input_global_scale")  # the range of FP4 activations
        return stored.weight(
            self.format,
            codes,
            scales,
            g_idx=stored.group_index("weight_g_idx", k, size, self.act_order),
            global_scale=self._divisor(stored) if has_global else None,
            input_scale=stored.input_scale(self.static),
        )

    def _divisor(self, stored: Stored) -> torch.Tensor:
        return stored.scalar("weight_global_scale")
