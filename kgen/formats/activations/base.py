"""What every activation format gives. The defaults are those of tokens that stay 16-bit floats."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div
from kgen.formats.format import Format
from kgen.formats.parts import Dice, Part, Tensors

SCALES_IN_WORD = 4  # packed UE8M0


@dataclass(frozen=True)
class ActivationFormat:
    # Names in kernels/prologues. The first makes an Activation of floats, and any other operands of that.
    prologues: ClassVar[tuple[str, ...]] = ()
    template: ClassVar[str] = ""  # the `Range` that the quantize prologue rounds with
    value_dtype: ClassVar[str] = ""  # of `Activation.values`, as a name in torch
    float_types: ClassVar[tuple[str, ...]] = ("bf16", "f16")
    operand_bytes: ClassVar[int] = 2
    least_capability: ClassVar[int] = 80
    mixes_columns: ClassVar[bool] = False  # so that its weights cannot be cut along K

    @property
    def quantized(self) -> bool:
        return bool(self.prologues)

    @property
    def group_k(self) -> int:
        """The values that share a scale, or 0 where a token has at most one."""
        return 0

    @property
    def plainest_format(self) -> Format:
        """Formats that differ only in their weights share this one's quantizer kernel."""
        raise NotImplementedError

    def operand(self, dtype: str) -> str:
        """The type that the tensor cores take, for floats of `dtype`."""
        return dtype

    def width(self, k: int) -> int:
        """Of `Activation.values`."""
        return k

    def operand_row_bytes(self, k: int) -> int:
        return k * self.operand_bytes

    def scale_columns(self, k: int) -> int:
        return ceil_div(k, self.group_k) if self.group_k else int(self.quantized)

    # The tensors that it keeps with a weight.

    def parts(self, k: int) -> dict[str, Part]:
        return {}

    def completed(self, tensors: Tensors) -> Tensors:
        return tensors

    def random(self, dice: Dice, k: int) -> Tensors:
        return {}

    def arguments(self, packed: Mapping[str, torch.Tensor], k: int) -> dict[str, Any]:
        """What its prologues take, by name. A tensor stands for its address."""
        return {}

    def is_static(self, packed: Mapping[str, torch.Tensor]) -> bool:
        """Whether the weight fixes the tokens' scale, which only a prologue of its own can apply."""
        return False

    def input_key(self, packed: Mapping[str, torch.Tensor], k: int) -> Hashable:
        """Equal for two weights exactly when one Activation serves both. Pickles hold it."""
        return ("float", k)

    def check_input(self, format: Format, key: Hashable | None, own_key: Hashable, k: int) -> None:
        """Refuses an Activation that has the right types and shapes, and yet means something else."""

    # The reference.

    def quantize(self, x: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """An Activation's values and scales."""
        raise NotImplementedError

    def operands(
        self, values: torch.Tensor, scales: Any, tensors: Tensors
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """float64 [..., K], and any scales [..., 1] that are left to the epilogue."""
        return values.detach().double(), None

    def disagreeing(
        self, values: torch.Tensor, scales: torch.Tensor, x: torch.Tensor, tensors: Tensors
    ) -> dict[str, tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For what a kernel made of x: where it is wrong, what it is, and what it should be."""
        pairs = zip(("values", "scales"), (values, scales), self.quantize(x, tensors))
        bits = {1: torch.int8, 4: torch.int32}
        return {
            name: (got.view(bits[got.itemsize]) != wanted.view(bits[got.itemsize]), got, wanted)
            for name, got, wanted in pairs
        }


@dataclass(frozen=True)
class FloatActivations(ActivationFormat):
    """bfloat16 or float16 tokens, as they are."""
