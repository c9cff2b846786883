"""What becomes of scaled and biased accumulators before they are rounded and stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from kgen.common.lazy import torch
from kgen.errors import ArgumentError


@dataclass(frozen=True)
class Epilogue:
    """Its template defines `epilogue`, which every store path applies. This one changes nothing."""

    template: ClassVar[str | Path] = "epilogues/identity.cuh"
    parts: ClassVar[int] = 1  # matrices in the weight, one above another, that each feed every output
    exact: ClassVar[bool] = True  # whether it gives the reference's very bits

    @property
    def label(self) -> str:
        """For its kernels' names."""
        return ""

    @property
    def stored_fields(self) -> dict[str, Any]:
        """What `epilogue_of` takes."""
        return {}

    def out_channels(self, n: int) -> int:
        return n

    def reference(self, biased: torch.Tensor) -> torch.Tensor:
        """float32 [..., N] to [..., out_channels]."""
        return biased


def _clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


_GATES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "silu": lambda gate, up: torch.nn.functional.silu(gate) * up,
    "gelu": lambda gate, up: torch.nn.functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": _clamped_swiglu,
}
ACTIVATIONS = tuple(_GATES)
MODEL_ACTIVATIONS = (
    "silu",
    "gelu",
    "gelu_tanh",
)  # those that change only the gate, as a model's `act_fn` does


@dataclass(frozen=True)
class GatedEpilogue(Epilogue):
    """activation(gate) * up, where the first half of the weight's rows are the gate's."""

    activation: str

    template: ClassVar = "epilogues/gated.cuh"
    parts: ClassVar = 2
    exact: ClassVar = False

    @property
    def label(self) -> str:
        return self.activation

    @property
    def stored_fields(self) -> dict[str, Any]:
        return {"activation": self.activation}

    def out_channels(self, n: int) -> int:
        if n % 2:
            raise ArgumentError(f"a gated weight must have a gate's rows and as many more; got N = {n}")
        return n // 2

    def reference(self, biased: torch.Tensor) -> torch.Tensor:
        return _GATES[self.activation](*biased.double().chunk(2, dim=-1)).float()


IDENTITY = Epilogue()
_GATED = {activation: GatedEpilogue(activation) for activation in ACTIVATIONS}


def gated(activation: object) -> Epilogue:
    if not (isinstance(activation, str) and activation in _GATED):
        raise ArgumentError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    return _GATED[activation]


def epilogue_of(activation: str | None = None) -> Epilogue:
    return IDENTITY if activation is None else gated(activation)


def likely_activations(config: Mapping[str, Any]) -> Sequence[str]:
    """Those that a model's gates may have, by its config.json, which names GELU's two forms loosely."""
    named = [str(config[name]) for name in ("hidden_act", "hidden_activation") if config.get(name)]
    if named and all(name in ("silu", "swish") for name in named):
        return ["silu"]
    return ["gelu", "gelu_tanh"] if named and all("gelu" in name for name in named) else MODEL_ACTIVATIONS
