"""Finds the problems that a model's layers will bring to their GPUs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kgen.common.checks import FLOATS
from kgen.common.environment import wants_invariance
from kgen.common.sizes import float_name
from kgen.errors import ArgumentError, ArgumentTypeError, naming_layer
from kgen.jit.driver import Gpu
from kgen.kernels.epilogues import epilogue_of
from kgen.kernels.manifest import Need
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import GatherSpec
from kgen.nn import Linear, _Product
from kgen.runtime.devices import gpu_for
from kgen.weight import Weight


class Use(NamedTuple):
    """A problem as some layer runs it."""

    device: torch.device
    gpu: Gpu
    problem: Problem
    k: int  # the input's, which padded groups make less than the problem's
    static: bool  # whether its input has a static scale, which no GEMM applies

    @property
    def needs(self) -> list[Need]:
        return [self.problem, *([GatherSpec(self.gpu.arch, self.k)] if self.k != self.problem.k else [])]


def uses_of(model: torch.nn.Module) -> list[Use]:
    """Each once. Layers that are on no GPU run the reference, and need nothing."""
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    dtypes, uses, elsewhere = _float_types(model), [], set()
    for name, module in model.named_modules():
        with naming_layer(name or None):
            for w, dtype, out_dtype, activation in _runnable(module, dtypes):
                if gpu := gpu_for(w.device):
                    kind = gpu.arch, str(dtype), str(out_dtype), w._experts, "offsets"
                    use = epilogue_of(activation), wants_invariance()
                    problem = Problem(w._weights, w._n, w._gemm_k, *kind, *use)
                    uses.append(Use(w.device, gpu, problem, w._k, problem.activations.is_static(w._tensors)))
                else:
                    elsewhere.add(str(w.device))
    if elsewhere and not uses:
        raise ArgumentError(
            f"model must have its kgen layers on a GPU; got them on {' and '.join(sorted(elsewhere))}"
        )
    if not uses:
        raise ArgumentError(
            f"model must hold a kgen layer or a kgen.Weight; got a {type(model).__name__} with none: "
            "call kgen.quantize_model first"
        )
    return list(dict.fromkeys(uses))


def _float_types(model: torch.nn.Module) -> list[torch.dtype]:
    """A 16-bit model may keep some parameters in float32, so that type counts only if it leads."""
    # A joined layer's bias is no module's parameter.
    biases = [each.bias for each in model.modules() if isinstance(each, Linear) and each.bias is not None]
    sizes: Counter[torch.dtype] = Counter()
    for tensor in {*model.parameters(), *biases}:
        if tensor.dtype in FLOATS and not torch.nn.parameter.is_lazy(tensor):
            sizes[tensor.dtype] += tensor.numel()
    most = max(sizes.values(), default=0)
    return [each for each in FLOATS if each in sizes and (each != torch.float32 or sizes[each] == most)]


def _runnable(module: torch.nn.Module, dtypes: Sequence[torch.dtype]) -> list[_Product]:
    """A weight that takes none of the model's types gets bfloat16, as it does from prebuild."""
    found = [
        each
        for each in _products(module, dtypes)
        if float_name("dtype", each.dtype) in each.weight._weights.activations.float_types
    ]
    served = {each.weight for each in found}
    return found + [each for each in _products(module, [torch.bfloat16]) if each.weight not in served]


def _products(module: torch.nn.Module, dtypes: Sequence[torch.dtype]) -> Iterator[_Product]:
    attributes = vars(module).copy()
    if isinstance(module, Linear):
        attributes.pop("weight", None)
    if own := getattr(module, "_products", None):  # a layer, or a block that fuses its layers
        yield from own(dtypes)
    for w in (each for value in attributes.values() for each in _weights_in(value)):
        # kgen.linear casts nothing, so under autocast its input may have either type.
        kind = w.device.type
        cast = [torch.get_autocast_dtype(kind)] if kind != "meta" and torch.is_autocast_enabled(kind) else []
        yield from (_Product(w, dtype, dtype) for dtype in (*dtypes, *cast))


def _weights_in(value: object) -> list[Weight]:
    held = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return [each for each in held if isinstance(each, Weight)]
