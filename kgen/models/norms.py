"""Finds a model's RMSNorms, and runs each in one launch."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.compiler import is_compiling

from kgen.models.extension import Extension
from kgen.nn import Linear
from kgen.ops.norm import rms_norm
from kgen.ops.operators import wants_gradient
from kgen.quant import reference
from kgen.runtime.devices import gpu_for

_EPS_NAMES = ("variance_epsilon", "eps")
_HALVES = (torch.bfloat16, torch.float16)


class _NormsInOneLaunch(Extension):
    """Under torch.compile the class's own forward runs, which the compiler joins to the residual's sum."""

    _eps_name: str
    _gain_offset: int  # 1 for Gemma's, whose weight is the gain less one
    _parameters: dict[str, Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = self._parameters.get("weight")
        if is_compiling() or kwargs or len(args) != 1 or weight is None or not _is_usual(args[0], weight):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        gain = weight.float() + self._gain_offset if self._gain_offset else weight
        return rms_norm(args[0], gain, getattr(self, self._eps_name))


def _is_usual(x: Any, weight: torch.Tensor) -> bool:
    """Then x has the type of the layer that it feeds, so whatever compiled that layer compiled its norm."""
    if type(x) is not torch.Tensor or type(weight) is not torch.nn.Parameter or x.dtype is not weight.dtype:
        return False
    plain = not (wants_gradient(x, weight) or torch._C._is_any_autocast_enabled())
    return plain and x.dtype in _HALVES and (x.is_cuda or x.is_cpu) and gpu_for(x.device) is not None


def _gain_offset(norm: Any, eps: float) -> int | None:
    """Found by running a copy of the module, since classes of one name differ from model to model."""
    k = len(norm.weight)
    values = torch.arange(7 * k, device="cpu", dtype=torch.float32).square().sin().view(7, k)
    weight, x = values[0], values[1:].view(2, 3, k) * values.new_tensor([1e-3, 1, 1e3])[:, None]
    dry = copy.copy(norm)
    try:
        vars(dry)["_parameters"] = {"weight": weight.bfloat16()}
        keeps_type = type(norm).forward(dry, x.bfloat16()).dtype is torch.bfloat16
        vars(dry)["_parameters"] = {"weight": weight}
        y = type(norm).forward(dry, x)
        for offset in (0, 1) if keeps_type and y.shape == x.shape else ():
            if torch.allclose(y, reference.rms_norm(x, weight + offset, eps, None)[0], rtol=1e-5, atol=1e-7):
                return offset
    except Exception:  # it takes something else
        pass
    return None


def fuse_norms(model: torch.nn.Module) -> None:
    layers = [each for each in model.modules() if isinstance(each, Linear)]
    weights = [product.weight for layer in layers for product in layer._products([torch.bfloat16])]
    widths = {(w._k,) for w in weights if w._gemm_k == w._k}
    for module in model.modules():
        if not type(module).__name__.endswith("RMSNorm") or isinstance(module, Extension):
            continue
        state = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
        eps_name = next((name for name in _EPS_NAMES if type(getattr(module, name, None)) is float), None)
        if list(state) == ["weight"] and state["weight"] in widths and eps_name and not module._modules:
            offset = _gain_offset(module, getattr(module, eps_name))
            if offset is not None:
                vars(module).update(_eps_name=eps_name, _gain_offset=offset)
                _NormsInOneLaunch.apply_to(module)
