"""One GEMM specialization with random operands: running it, and what the reference makes of them."""

from __future__ import annotations

from functools import cached_property
from itertools import product

import torch

from generators.data import Dice, Guarded, laid_out, random_tokens, random_weights
from generators.routes import routed
from kgen.activation import Activation
from kgen.common.tensors import in_groups
from kgen.formats import SHARED
from kgen.jit.driver import Gpu
from kgen.kernels.mainloops import Spec
from kgen.kernels.prologues.base import scale_pitch
from kgen.kernels.steps import Input
from kgen.quant import reference
from kgen.runtime import arguments
from kgen.runtime.arguments import TORCH_TYPES
from kgen.runtime.call import Call
from kgen.weight import packing
from kgen.weight.stacking import stacked

_FRACTION = 0x007FFFFF  # of a float32
_FLUSHED = 1e-30  # a gate's sigmoid flushes to zero, so a product below this may be lost


class Trial:
    """Operands are drawn on `dice.device` and used on `device`, so that two devices can share them."""

    def __init__(self, spec: Spec, most_tokens: int, dice: Dice, device: torch.device) -> None:
        problem = self.problem = spec.problem
        self._spec, self._device = spec, device
        self._plain = random_weights(dice, problem)
        shared = {
            name: self._plain.tensors[name] for name, part in self._plain.parts.items() if part.rows == SHARED
        }
        others = [random_weights(dice, problem).replaced(None, **shared) for _ in range(1, problem.experts)]
        self._plains = [self._plain, *others]
        self._floats = random_tokens(dice, problem, most_tokens)
        self._bias = dice.normal(len(self._plains), problem.n)
        self._quantized = self._quantize(dice) if problem.activations.quantized else None
        self._arguments = self._on_device()

    def _quantize(self, dice: Dice) -> Activation:
        problem, m = self.problem, len(self._floats)
        if not problem.expands:
            return reference.quantize_activation(self._floats, self._plain)
        codes = dice.integers(0, 256, m, problem.activations.width(problem.k), dtype=torch.uint8)
        return Activation(codes, dice.near_one(m), problem.format, self._floats.dtype)

    def _on_device(self) -> arguments.Weights:
        problem, weights = self.problem, self.problem.weights
        packed = [*map(packing.pack, self._plains)]
        whole = stacked(weights, packed) if problem.experts else packed[0]
        tensors = {name: tensor.to(self._device) for name, tensor in whole.items()}
        rows, skew = tensors["codes"], int(not weights.aligned)
        codes = rows.new_empty(rows.numel() + skew)[skew:].view(rows.shape).copy_(rows)
        given = weights.arguments(tensors) | problem.activations.arguments(tensors, problem.k)
        return arguments.weights(codes, by_expert=bool(problem.experts), **given)

    def bias(self, turn: int) -> torch.Tensor | None:
        dtype = (torch.bfloat16, None, torch.float32, torch.float16)[turn % 4]
        return None if dtype is None else self._bias.to(dtype)

    @cached_property
    def products(self) -> torch.Tensor:
        """float32, before the bias, for all the tokens through each expert."""
        x = self._quantized or self._floats
        return torch.stack([reference.linear(x, plain, out_dtype=torch.float32) for plain in self._plains])

    def expected(self, m: int, turn: int) -> torch.Tensor:
        """float32, with NaN in the rows that must not be written."""
        return self._written(self.problem.epilogue.reference(self._biased(m, turn)), turn)

    def slack(self, m: int, turn: int, stray: torch.Tensor) -> torch.Tensor:
        """How far each output can move if each product strays this far."""
        epilogue, biased = self.problem.epilogue, self._biased(m, turn)
        corners = product((-stray, stray), repeat=epilogue.parts)
        moves = (torch.stack(corner).repeat_interleave(self.problem.out_n) for corner in corners)
        moved = torch.stack([epilogue.reference(biased + move) for move in moves])
        return self._written((moved - epilogue.reference(biased)).abs().amax(0).clamp(min=_FLUSHED), turn)

    def _biased(self, m: int, turn: int) -> torch.Tensor:
        products, bias = self.products[:, :m], self.bias(turn)
        return products if bias is None else products + bias[:, None]

    def _written(self, values: torch.Tensor, turn: int) -> torch.Tensor:
        """From the values through every expert, those through each token's own."""
        m = values.shape[1]
        if not self.problem.experts:
            return values[0]
        owners = routed(self.problem, m, turn)[1].to(values.device)
        own = values[owners, torch.arange(m, device=values.device)]
        return own.masked_fill(owners[:, None] < 0, torch.nan)

    def _token_scales(self, scales: torch.Tensor, turn: int) -> torch.Tensor:
        """Block scales take turns at being row-major, token-major and, if they are powers of two, packed."""
        if scales.dim() == 1 or turn % 3 == 0:
            return scales.clone()
        if turn % 3 == 2 and not (scales.view(torch.int32) & _FRACTION).any():
            exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
            scales = in_groups(exponents, 4).flatten().view(torch.int32).view(len(scales), -1)
        return scales.new_empty_strided(scales.shape, (1, scale_pitch(len(scales)))).copy_(scales)

    def run(self, gpu: Gpu, m: int, turn: int) -> Guarded:
        """The first `m` tokens. `turn` varies all that is not compiled in: bias, strides and scale layout."""
        problem, device, gaps = self.problem, self._device, turn % 2 == 1
        out = Guarded(
            m, problem.out_n, TORCH_TYPES[problem.out_dtype], device, gaps, spare_rows=self._spec.tokens
        )
        bias = self.bias(turn)
        bias = None if bias is None else (bias if problem.experts else bias[0]).to(device)
        routes = routed(problem, m, turn)[0].to(device) if problem.experts else None
        values, scales = self._floats, None
        if self._quantized and not self._spec.takes_floats:
            values = self._quantized.values
            scales = self._token_scales(self._quantized.scales[:m].to(device), turn)
        values = laid_out(values[:m].to(device), gaps)
        steps = Call(gpu, self._spec, Input(floats=scales is None))
        steps.for_shape(values.shape, values.dtype)(self._arguments, values, scales, bias, out.matrix, routes)
        return out
