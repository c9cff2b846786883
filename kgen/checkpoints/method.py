"""What each file format's module provides. None of them imports torch, so that prebuild can use them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kgen.checkpoints.settings import NameList
from kgen.formats import Format

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class Layout(ABC):
    """How one layer is stored."""

    format: Format

    scales_in_model_type: ClassVar = False  # which may be float32
    scales_may_be_float32: ClassVar = False  # whatever the model's type

    @abstractmethod
    def weight(self, stored: Stored) -> Weight: ...

    def format_at(self, k: int) -> Format:
        """The format of a layer with this K."""
        return self.format

    def holds(self, k: int) -> bool:
        """Whether `weight` can read a layer with this K. If not, `floats` can."""
        return True

    def floats(self, stored: Stored) -> torch.Tensor:
        return self.weight(stored).dequantize()

    def bias_scale(self, stored: Stored) -> torch.Tensor | None:
        return None

    @property
    def norm_eps(self) -> float | None:
        """Set if the layer puts its input through an RMS norm of its own."""
        return None

    @property
    def reads_floats(self) -> bool:
        """Whether the file holds float weights, which the format quantizes on loading."""
        return False

    @property
    def reorders(self) -> bool:
        """Whether groups are scattered along K."""
        return False


class Method(ABC):
    """A whole model's config, which a subclass reads from its Settings."""

    layouts: list[Layout]  # all that the config can give a layer
    # Most configs do not list every layer that their writer left alone, such as routers and vision towers.
    lists_every_float_layer: ClassVar = False
    scales_activations: ClassVar = False  # whether an activation function may have `scales` to divide by

    @abstractmethod
    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        """None if the config leaves this layer unquantized."""

    def layout_shown_by(self, stored: Stored) -> Layout | None:
        """Set where a layer's tensors say how it is stored, whatever the config lists."""
        return None


class UniformMethod(Method):
    """One layout for every layer that the config does not list."""

    _skipped = NameList([])

    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        return None if name in self._skipped else self.layouts[0]
