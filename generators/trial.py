"""One GEMM specialization with random operands: running it, and what the reference makes of them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from generators.data import Dice, Guarded, laid_out, random_tokens, random_weights
from generators.routes import routed
from kgen.activation import Activation
from kgen.compat.bitnet import convert_weight_int8_to_int2
from kgen.formats.plain import PlainWeight, in_groups
from kgen.kernels.mainloops import Spec
from kgen.quant import reference
from kgen.runtime import arguments
from kgen.runtime.binding import ExpertBinding, bound
from kgen.runtime.gemm import TORCH_TYPES, Gemm
from kgen.weight import Weight, packing
from kgen.weight.stacking import stacked


class Trial:
    """Operands are drawn on `dice.device` and used on `device`, so that two devices can share them."""

    def __init__(self, spec: Spec, most_tokens: int, dice: Dice, device: torch.device) -> None:
        problem = self._problem = spec.problem
        self._spec, self._device = spec, device
        self._plain = random_weights(dice, problem)
        shared: dict[str, Any] = {"coding": self._plain.coding, "levels": self._plain.levels}
        others = [replace(random_weights(dice, problem), **shared) for _ in range(1, problem.experts)]
        self._plains = [self._plain, *others]
        self._floats = random_tokens(dice, problem, most_tokens)
        self._bias = dice.normal(len(self._plains), problem.n)
        self._quantized = self._quantize(dice) if problem.preparation else None
        self._weight = None
        if problem.storage == "packed" and problem.routing == "offsets":
            weights = [Weight._from_plain(plain) for plain in self._plains]
            self._weight = (Weight.stack(weights) if problem.experts else weights[0]).to(device)
        self._borrowed = None if self._weight else self._borrow()

    def _quantize(self, dice: Dice) -> Activation:
        problem, m = self._problem, len(self._floats)
        if problem.preparation != "expand":
            return reference.quantize_activation(self._floats, self._plain)
        nibbles = dice.integers(0, 256, m, (problem.k + 1) // 2, dtype=torch.uint8)
        return Activation(nibbles, dice.near_one(m), problem.format, self._floats.dtype)

    def _borrow(self) -> arguments.Weights:
        """The weights as a drop-in's caller holds them."""
        problem = self._problem
        packed = stacked([*map(packing.pack, self._plains)]) if problem.experts else packing.pack(self._plain)
        tensors = {name: tensor.to(self._device) for name, tensor in packed.items()}
        if problem.storage == "bitnet":
            codes = convert_weight_int8_to_int2(self._plain.codes).to(self._device)
            return arguments.weights(codes, tensors["scales"][: len(problem.part_starts) + 1].clone())
        rows, skew = tensors["codes"][..., : problem.weight_row_bytes], int(problem.storage == "bytes")
        codes = rows.new_empty(rows.numel() + skew)[skew:].view(rows.shape).copy_(rows)
        codebooks = tuple(tensors.get("codebooks", ()))
        steps = tensors.get("steps", 1.0)
        weights = arguments.weights(
            codes, tensors["scales"], codebooks, steps, by_expert=bool(problem.experts)
        )
        return weights._replace(tensors=(*weights.tensors, *tensors.values()))

    def bias(self, turn: int) -> torch.Tensor | None:
        dtype = (torch.bfloat16, None, torch.float32, torch.float16)[turn % 4]
        return None if dtype is None else self._bias.to(dtype)

    @cached_property
    def sums(self) -> torch.Tensor:
        """float32, before the bias, for all the tokens through each expert."""
        return torch.stack([self._sums(plain) for plain in self._plains])

    def expected(self, m: int, turn: int) -> torch.Tensor:
        """float32, with NaN in the rows that must not be written."""
        sums, bias = self.sums[:, :m], self.bias(turn)
        values = sums if bias is None else sums + bias[:, None]
        if not self._problem.experts:
            return values[0]
        owners = routed(self._problem, m, turn)[1].to(values.device)
        own = values[owners, torch.arange(m, device=values.device)]
        return own.masked_fill(owners[:, None] < 0, torch.nan)

    def _sums(self, plain: PlainWeight) -> torch.Tensor:
        x = self._quantized
        if x is None or self._problem.storage != "bitnet":
            return reference.linear(x or self._floats, plain, out_dtype=torch.float32)
        unscaled = Activation(x.values, torch.ones_like(x.scales), x.format, torch.float32)
        sums = reference.linear(unscaled, replace(plain, scales=torch.ones_like(plain.scales)))
        rows = torch.arange(self._problem.n, device=sums.device)
        parts = sum(((rows >= start).long() for start in self._problem.part_starts), torch.zeros_like(rows))
        return sums / x.scales[:, None] * plain.scales[parts]

    def _token_scales(self, scales: torch.Tensor, turn: int) -> torch.Tensor:
        """Block scales take turns at being row-major, token-major and packed."""
        if scales.dim() == 1 or turn % 3 == 0:
            return scales.clone()
        if turn % 3 == 2 and self._problem.format.ue8m0:
            exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
            scales = in_groups(exponents, 4).flatten().view(torch.int32).view(len(scales), -1)
        return scales.new_empty_strided(scales.shape, (1, arguments.scale_pitch(len(scales)))).copy_(scales)

    def run(self, gemm: Gemm, m: int, turn: int) -> Guarded:
        """The first `m` tokens. `turn` varies all that is not compiled in: bias, strides and scale layout."""
        problem, device, gaps = self._problem, self._device, turn % 2 == 1
        out = Guarded(
            m, problem.n, TORCH_TYPES[problem.out_dtype], device, gaps, spare_rows=self._spec.tokens
        )
        bias = self.bias(turn)
        bias = None if bias is None else (bias if problem.experts else bias[0]).to(device)
        routes = routed(problem, m, turn)[0].to(device) if problem.experts else None
        values, scales = self._floats, None
        if self._quantized and not gemm.takes_floats:
            values = self._quantized.values
            scales = self._token_scales(self._quantized.scales[:m].to(device), turn)
        values = laid_out(values[:m].to(device), gaps)
        if self._weight:
            x = values if scales is None else Activation(values, scales, problem.format, self._floats.dtype)
            w, binding = self._weight, bound(self._weight)
            if isinstance(binding, ExpertBinding) and routes is not None:
                binding.grouped_linear(x, w, routes, bias, None, out.matrix, None, lambda gpu, floats: gemm)
            else:
                binding.linear(x, w, bias, out.matrix, None, lambda gpu, floats: gemm)
        elif self._borrowed:
            gemm(self._borrowed, values, scales, bias, out.matrix, routes)
        return out
