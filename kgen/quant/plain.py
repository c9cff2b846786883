"""A quantized matrix with nothing packed: what quantizers make, packers take and the reference runs."""

from __future__ import annotations

import torch

from kgen.formats import Format, Part, WeightFormat, weight_format


class PlainWeight:
    """`tensors` holds the [N, K] codes and the format's parts. Nothing is checked: see `validation`."""

    def __init__(
        self, format: Format | WeightFormat, codes: torch.Tensor, scales: torch.Tensor, **others: torch.Tensor
    ) -> None:
        self.weights = weight_format(format) if isinstance(format, Format) else format
        self.format, self.codes = self.weights.format, codes
        self.tensors = {"codes": codes, "scales": scales, **others}

    @property
    def scales(self) -> torch.Tensor:
        return self.tensors["scales"]

    @property
    def parts(self) -> dict[str, Part]:
        """The declarations of those that it has."""
        declared = self.weights.all_parts(*self.codes.shape)
        return {name: part for name, part in declared.items() if name in self.tensors}

    @property
    def part_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.tensors[name] for name in self.parts}

    def replaced(self, format: Format | None = None, **changes: torch.Tensor | None) -> PlainWeight:
        """None takes a tensor away."""
        tensors = {name: tensor for name, tensor in (self.tensors | changes).items() if tensor is not None}
        return PlainWeight(format or self.weights, **tensors)

    def generalized(self) -> PlainWeight:
        """The same values in the form that weights which differ only in their scales' form can share."""
        return PlainWeight(self.weights.general_format, **self.weights.generalized(self.tensors))
