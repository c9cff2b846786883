"""Each library's projections for decode_model.py. A converter changes one bf16 decoder layer in place."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import nn

import kgen
from kgen.models.fusion import SIBLINGS, SharedLaunch

Make = Callable[[int, int], nn.Module]  # from N and K

# Llama-3-8B's, as (N, K): q and o; down; k and v; gate and up; q, k and v joined; gate and up joined.
SHAPES = [(4096, 4096), (4096, 14336), (1024, 4096), (14336, 4096), (6144, 4096), (28672, 4096)]


class Part(nn.Module):
    """Gives a rival the same means of sharing a launch that kgen's layers have."""

    def __init__(self, shared: SharedLaunch, index: int) -> None:
        super().__init__()
        self.shared, self.index = shared, index

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shared.output(self.index, x)


def replace(layer: nn.Module, make: Make, fused: bool) -> None:
    for parent, names in zip((layer.self_attn, layer.mlp), SIBLINGS):
        if fused:
            sizes = [getattr(parent, name).out_features for name in names]
            shared = SharedLaunch(parent, make(sum(sizes), getattr(parent, names[0]).in_features), sizes)
            for index, name in enumerate(names):
                setattr(parent, name, Part(shared, index))
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, make(child.out_features, child.in_features))


def bf16(layer: nn.Module, fused: bool) -> None:
    like = layer.mlp.down_proj.weight
    replace(layer, lambda n, k: nn.Linear(k, n, bias=False, device=like.device, dtype=like.dtype), fused)


def w4a16(layer: nn.Module) -> None:
    """Each projection is checked against its own dequantized weight before anything is timed."""
    kgen.quantize_model(layer, "w4a16", progress=False)
    for name, module in layer.named_modules():
        if isinstance(module, kgen.Linear):
            weight = module.weight.dequantize()
            for tokens in (1, 16):
                x = torch.randn(tokens, module.in_features, device=weight.device).bfloat16()
                expected = x.float() @ weight.T
                error = (module(x) - expected).norm() / expected.norm()
                if not error < 0.015:
                    raise ArithmeticError(f"{name} is wrong at {tokens} tokens: relative error {error:.3g}")


@cache
def humming_original(n: int, k: int) -> tuple[object, torch.Tensor, dict[str, torch.Tensor]]:
    """Its config, locks and tensors. Those wait on the host, so that they count in nobody's memory."""
    from peers import humming_layer

    layer = humming_layer.__wrapped__("w4a16", n, k)
    names = [name for name in ("weight", "weight_scale", "zero_point") if hasattr(layer, name)]
    tensors = {name: getattr(layer, name).detach().cpu() for name in names}
    return layer.humming_config, layer.locks, tensors


@cache
def humming_call(n: int, k: int, m: int) -> Callable[..., torch.Tensor]:
    """The kernel that Humming's own heuristics choose for m tokens. Its layer would compile all m's."""
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    config, locks, _ = humming_original(n, k)
    tuning = dict(get_heuristics_config(config, m))  # forcing PDL on slows a whole model
    return partial(humming_forward, config, locks=locks, tuning_config=json.dumps(tuning))


class Humming(nn.Module):
    def __init__(self, n: int, k: int) -> None:
        super().__init__()
        self.n, self.k = n, k
        self.tensors = {name: tensor.cuda() for name, tensor in humming_original(n, k)[2].items()}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.k).contiguous()
        y = humming_call(self.n, self.k, len(rows))(rows, **self.tensors)
        return y.view(*x.shape[:-1], self.n)


def humming(layer: nn.Module, fused: bool) -> None:
    replace(layer, Humming, fused)


def warm_humming(shape: int, batch: int) -> None:
    n, k = SHAPES[shape]
    Humming(n, k)(torch.zeros(batch, k, dtype=torch.bfloat16, device="cuda"))
    torch.cuda.synchronize()


VARIANTS: dict[str, dict[str, Callable[[nn.Module], None]]] = {
    "kgen": {"fused": w4a16},
    "bf16": {"apart": partial(bf16, fused=False), "fused": partial(bf16, fused=True)},
    "humming": {"apart": partial(humming, fused=False), "fused": partial(humming, fused=True)},
}
