"""w4a4: rotated unit rows as 4-bit indices into an int8 codebook, with each row's norm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.tensors import check_finite, from_nibbles, in_groups, to_nibbles
from kgen.formats.activations.rotated import RotatedActivations, given_together
from kgen.formats.format import Format
from kgen.formats.lloyd_max import fit_int8, lloyd_max_levels
from kgen.formats.parts import SHARED, Dice, Part, Tensors
from kgen.formats.weights.base import WeightFormat

# Saved, each of these holds the weight's and then the activation's.
_PAIRS = {"codebooks": ("codebook", "activation_codebook"), "steps": ("step", "activation_step")}
_PAIRED = {name for pair in _PAIRS.values() for name in pair}


@dataclass(frozen=True)
class W4A4(WeightFormat):
    name, bits = "w4a4", 4
    options = {"block_size": (None, *(1 << bits for bits in range(17)))}
    decoder = "formats/decoders/codebook.cuh"
    scale_rule = "formats/scales/norms.cuh"
    decode_instructions = 7.0

    @cached_property
    def activations(self) -> RotatedActivations:
        return RotatedActivations(self.format.block_size)

    @property
    def decoded_ahead(self) -> float:
        return 2.5

    @property
    def tuned_like(self) -> Format:
        return Format(self.name)

    def arguments(self, packed: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return {name: packed[name] for name in ("scales", "codebook", "steps")}

    def parts(self, n: int, k: int) -> dict[str, Part]:
        return super().parts(n, k) | {
            "codebook": Part("int8", (16,), SHARED, bounds=(-128, 127)),
            "step": Part("float32", (), SHARED, from_number=True),  # the value of one int8 unit
        }

    def completed(self, tensors: Tensors) -> Tensors:
        """The codebook defaults to Lloyd-Max's, and the activation's to the weight's."""
        codes = tensors["codes"]
        if not (own := given_together(tensors, "codebook", "step")):
            entries, step = fit_int8(lloyd_max_levels(codes.shape[1]))
            own = codes.new_tensor(entries, dtype=torch.int8), codes.new_tensor(step, dtype=torch.float32)
        token = given_together(tensors, "activation_codebook", "activation_step") or own
        check_finite("step and activation_step", torch.stack((own[1], token[1])))
        return tensors | dict(
            zip(("codebook", "step", "activation_codebook", "activation_step"), own + token)
        )

    def shared_tensors(self, weight: torch.Tensor) -> Tensors:
        defaults = self.activations.completed(self.completed({"codes": weight}))
        return {name: tensor for name, tensor in defaults.items() if name != "codes"}

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        return dict(zip(("codes", "scales"), self.activations.codes(rows, shared, eps=0)))

    @classmethod
    def swept_options(cls, for_quantizer: bool) -> Mapping[str, tuple[Any, ...]]:
        return {"block_size": (None, 1, 8, 128) if for_quantizer else (None,)}  # no GEMM depends on it

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        own = {"codebook": dice.integers(-128, 128, 16, dtype=torch.int8), "step": dice.near_one() / 128}
        return super().random(dice, n, k) | own

    def operands(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return tensors["codebook"].double()[tensors["codes"][rows].int()]

    def scaled(
        self, products: torch.Tensor, token_scales: Any, tensors: Tensors, rows: slice
    ) -> torch.Tensor:
        step = tensors["step"] * tensors["activation_step"]
        return products * ((token_scales * tensors["scales"][rows]) * step)

    def dequantize(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        units = self.activations.unrotated(self.operands(tensors, rows) * tensors["step"], tensors)
        return units * tensors["scales"][rows, None]

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return to_nibbles(in_groups(codes, self.block_k).flatten(1))

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        return from_nibbles(packed, 2 * packed.shape[1])

    def pack_parts(self, parts: Tensors) -> Tensors:
        return parts | {"steps": self.to_saved(parts)["steps"]}  # kernels read both through one pointer

    def unpack_parts(self, packed: Tensors, k: int) -> Tensors:
        return {name: tensor for name, tensor in packed.items() if name != "steps"}

    def saved_parts(self, n: int, k: int) -> dict[str, Part]:
        others = {name: part for name, part in self.all_parts(n, k).items() if name not in _PAIRED}
        return others | {"codebooks": Part("int8", (2, 16), SHARED), "steps": Part("float32", (2,), SHARED)}

    def to_saved(self, parts: Tensors) -> Tensors:
        pairs = {name: torch.stack([parts[each] for each in pair]) for name, pair in _PAIRS.items()}
        return {name: tensor for name, tensor in parts.items() if name not in _PAIRED} | pairs

    def from_saved(self, saved: Tensors) -> Tensors:
        apart = {each: tensor for name, pair in _PAIRS.items() for each, tensor in zip(pair, saved[name])}
        return {name: tensor for name, tensor in saved.items() if name not in _PAIRS} | apart
