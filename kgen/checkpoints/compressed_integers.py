"""Integer weights as compressed-tensors stores them: packed along each row, or one to a byte."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kgen.checkpoints.method import Layout
from kgen.common.sizes import MAX_K, MAX_N, ceil_div, checked_size
from kgen.errors import ArgumentError

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class IntegerLayout(Layout):
    packed: bool
    dense: bool | None  # what the writer's version implies, if the config gives it
    one_scale: bool
    group_size: int | None
    act_order: bool
    static: bool

    scales_in_model_type: ClassVar = True

    @property
    def reorders(self) -> bool:
        return self.act_order

    def weight(self, stored: Stored) -> Weight:
        middle = 1 << (self.format.bits - 1)
        if self.packed:
            n, k = stored.sizes("weight_shape", 2)
            n, k = checked_size("weight_shape[0]", n, 1, MAX_N), checked_size("weight_shape[1]", k, 1, MAX_K)
            words = stored.take("weight_packed", "int32", n, None)
            dense = self._is_dense(words.shape[1], k)
            codes = self._unpacked(stored, words, k, dense)
        else:
            codes, dense = stored.take("weight", "int8", None, None).byte() + middle, True
            n, k = codes.shape
        groups = ceil_div(k, self.group_size or k)
        if self.one_scale:
            scales = stored.scalar("weight_scale").expand(n, 1)
        else:
            scales = stored.take("weight_scale", "float", n, groups)
        zeros = self._zeros(stored, n, groups, dense)
        g_idx = stored.group_index("weight_g_idx", k, self.group_size, self.act_order)
        return stored.integers(self.format, codes, scales, zeros, g_idx, stored.input_scale(self.static))

    def _zeros(self, stored: Stored, n: int, groups: int, dense: bool) -> torch.Tensor | None:
        name, middle = "weight_zero_point", 1 << (self.format.bits - 1)
        symmetric = self.format.options.get("symmetric", True)
        if symmetric and name not in stored:
            return None
        if self.one_scale:
            zeros = stored.scalar(name, "int8").short().expand(n, 1) + middle
        elif stored.holds(name, "int8") or not self.packed:  # early writers did not pack them
            zeros = stored.take(name, "int8", n, groups).short() + middle
        else:
            words = stored.take(name, "int32", self._words(n, dense), groups)
            zeros = self._unpacked(stored, words.T, n, dense).T
        if symmetric and (zeros != middle).any():
            raise ArgumentError(f"{name} must be zero, since the config says that weights are symmetric")
        return zeros

    def _words(self, count: int, dense: bool) -> int:
        bits = self.format.bits
        return ceil_div(count * bits, 32) if dense else ceil_div(count, 32 // bits)

    def _is_dense(self, width: int, k: int) -> bool:
        """The row's length tells the two packings apart, unless it is short."""
        fitting = [dense for dense in (True, False) if self._words(k, dense) == width]
        if not fitting:
            raise ArgumentError(
                f"weight_packed must have {self._words(k, True)} words a row for K = {k} at "
                f"{self.format.bits} bits; got {width}"
            )
        if len(fitting) == 1 or 32 % self.format.bits == 0:
            return fitting[0]
        if self.dense is None:
            raise ArgumentError(
                f"both {self.format.bits}-bit packings fit K = {k}, so the config must give its 'version'"
            )
        return self.dense

    def _unpacked(self, stored: Stored, words: torch.Tensor, count: int, dense: bool) -> torch.Tensor:
        bits = self.format.bits
        if dense:
            return stored.fields(words, bits, count)
        return stored.fields(words.reshape(-1, 1), bits, 32 // bits).reshape(len(words), -1)[:, :count]
