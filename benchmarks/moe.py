"""Time a whole mixture-of-experts layer, from its routing to its weighted sum.

Prints CSV rows: model,tokens,scheme,variant,microseconds. `products` is kgen's two grouped products with
nothing round them.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from peers import FP8, Variants, checked, humming_layer_of, humming_weights, normal, uniform
from suite import format_of, takes_fp8
from timing import microseconds
from vllm_kernels import has_vllm, vllm_module
from vllm_peers import Grouped, code_type, marlin_locks, marlin_tensors


class Model(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int
    schemes: tuple[str, ...] = ("w4a16", "fp8")
    activation: str = "silu"
    biased: bool = False

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(2 * self.inner, self.hidden), (self.hidden, self.inner)]


MODELS = {
    "qwen3-30b": Model(128, 2048, 768, 8),
    "mixtral": Model(8, 4096, 14336, 2),
    "deepseek-v3-tp8": Model(256, 7168, 256, 8),
    "gpt-oss-20b": Model(
        32, 2880, 2880, 4, ("mxfp4", "mxfp4-fp8", "mxfp4-fp8-fast"), "clamped_swiglu", biased=True
    ),
}
TOKENS = 1, 16, 128, 4096
# Against the unquantized weights. A wrong expert gives 0.5 or more.
TOLERANCES = {"w4a16": 0.25, "fp8": 0.09, "mxfp4": 0.25}

Routes = list[tuple[torch.Tensor, torch.Tensor]]  # weights and experts, [tokens, top_k]


@lru_cache(maxsize=1)
def floats(model: Model) -> list[torch.Tensor]:
    return [normal(model.experts, n, k).div_(k**0.5) for n, k in model.shapes]


@lru_cache(maxsize=1)
def biases(model: Model) -> tuple[torch.Tensor | None, ...]:
    return tuple(normal(model.experts, n).div_(2) if model.biased else None for n, _ in model.shapes)


def activated(model: Model, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if model.activation == "silu":
        return torch.nn.functional.silu(gate) * up
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


def expected(
    model: Model, matrices: list[torch.Tensor], x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor
) -> torch.Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in experts.unique().tolist():
        tokens, slots = (experts == expert).nonzero().T
        gate_up, down = (
            partial(torch.nn.functional.linear, weight=w[expert], bias=None if bias is None else bias[expert])
            for w, bias in zip(matrices, biases(model))
        )
        y[tokens] += down(activated(model, *gate_up(x[tokens]).chunk(2, -1))) * weights[tokens, slots, None]
    return y


def first_checked(model: Model, scheme: str, x: torch.Tensor, routes: Routes, calls: list[Any]) -> list[Any]:
    checked(calls[:1], expected(model, floats(model), x, *routes[0]), TOLERANCES[format_of(scheme).scheme])
    return calls


@lru_cache(maxsize=1)
def stacks(model: Model, scheme: str) -> list[Any]:
    from kgen import quantize

    return [quantize(each, format_of(scheme)) for each in floats(model)]


def kgen(model: Model, scheme: str, x: torch.Tensor, routes: Routes) -> Variants:
    from kgen import moe

    layer = partial(moe, x, *stacks(model, scheme), activation=model.activation, biases=biases(model))
    calls = first_checked(model, scheme, x, routes, [partial(layer, *route[::-1]) for route in routes])
    # Against its own weights, only the tokens' rounding is left.
    own = [each.dequantize().bfloat16() for each in stacks(model, scheme)]
    checked(calls[:1], expected(model, own, x, *routes[0]), 0.07 if takes_fp8(scheme) else 0.02)
    yield "kgen", calls


def products(model: Model, scheme: str, x: torch.Tensor, routes: Routes) -> Variants:
    from kgen import grouped_linear, quantize_activation

    gate_up, down = stacks(model, scheme)
    rows = [normal(routes[0][1].numel(), k) for _, k in model.shapes]
    if takes_fp8(scheme):
        rows = [quantize_activation(each, w) for each, w in zip(rows, (gate_up, down))]
    firsts = torch.arange(model.experts + 1, device=x.device)
    offsets = [torch.searchsorted(chosen.flatten().sort()[0], firsts, out_int32=True) for _, chosen in routes]

    def both(own: torch.Tensor) -> torch.Tensor:
        grouped_linear(rows[0], gate_up, own)
        return grouped_linear(rows[1], down, own)

    yield "kgen-products-alone", [partial(both, own) for own in offsets]


def fused_moe(name: str) -> Any:
    return vllm_module(f"model_executor.layers.fused_moe.{name}")


def vllm(model: Model, scheme: str, x: torch.Tensor, routes: Routes) -> Variants:
    count, routes = model.experts, [(weights, experts.int()) for weights, experts in routes]
    if scheme == "fp8":
        codes = [(each * (64 * each.shape[-1] ** 0.5)).to(FP8) for each in floats(model)]
        scales = [uniform(count, n // 128, k // 128) / 3000 for n, k in model.shapes]
        config = fused_moe("config").fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128])
        layer = partial(fused_moe("fused_moe").fused_experts, x, *codes, quant_config=config)
        yield "vllm-triton", [partial(layer, *route) for route in routes]
        return
    if scheme != "w4a16":
        return
    one = [marlin_tensors(Grouped.random(n, k, 4), 4, False) for n, k in model.shapes]
    codes, scales, zeros = ([each[None].repeat(count, 1, 1) for each in pair] for pair in zip(*one))
    options = {"w1_zeros": zeros[0], "w2_zeros": zeros[1], "workspace": marlin_locks(x.device)}
    layer = partial(
        fused_moe("experts.marlin_moe").fused_marlin_moe, x, *codes, None, None, *scales, **options
    )
    yield "vllm-marlin", [partial(layer, *route, code_type(4, False).id) for route in routes]


@lru_cache(maxsize=1)
def humming_layers(model: Model, scheme: str) -> list[tuple[Any, dict[str, torch.Tensor]]]:
    scheme = scheme.removesuffix("-fast")  # it has only the one way
    layers = [humming_layer_of(scheme, *each) for each in zip(floats(model), biases(model))]
    return [(layer, humming_weights(layer, 1)[0]) for layer in layers]


def humming(model: Model, scheme: str, x: torch.Tensor, routes: Routes) -> Variants:
    """The kernels that vLLM's Humming backend launches, as shipped and with PDL forced on."""
    from humming.forward import humming_forward, may_process_input
    from humming.tune import get_heuristics_config

    (first, first_weights), (second, second_weights) = humming_layers(model, scheme)
    gates = vllm_module("model_executor.layers.quantization.utils.humming.activation")
    kind, limits = gates.MoEActivation.SILU, None
    if model.activation == "clamped_swiglu":
        kind = gates.MoEActivation.SWIGLUOAI_UNINTERLEAVE
        limits = gates.ApplyMoEActivationConfig(clamp_limit=7.0, alpha=1.702, beta=1.0)
    gated = gates.get_humming_activation(kind, limits)
    align, rows = fused_moe("moe_align_block_size").moe_align_block_size, len(x) * model.top_k
    shipped = [
        dict(get_heuristics_config(each.humming_config, rows, gemm_type="indexed"))
        for each in (first, second)
    ]

    def layer(pdl: bool, weights: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        heights = [tuning["block_shape"][0] for tuning in shipped]
        orders = {
            each: align(experts, each, model.experts, ignore_invalid_experts=True) for each in {*heights}
        }
        y, steps = x, [(first, first_weights, model.top_k, {}), (second, second_weights, 1, gated)]
        for (own, tensors, top_k, gate), tuning, height in zip(steps, shipped, heights):
            y, by_group, by_token = may_process_input(own.humming_config, y, use_pdl=pdl or None, **gate)
            y = humming_forward(
                own.humming_config,
                y,
                input_scale=by_token if by_group is None else by_group,
                locks=own.locks,
                top_k=top_k,
                valid_shape_m=rows,
                compute_config=json.dumps({"gemm_type": "indexed"}),
                tuning_config=json.dumps(tuning | ({"use_pdl": True} if pdl else {})),
                **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), orders[height])),
                **tensors,
            )
        return fused_moe("moe_fused_mul_sum").moe_fused_mul_sum(y.view(*experts.shape, -1), weights)

    for pdl in False, True:
        calls = [partial(layer, pdl, weights, experts.int()) for weights, experts in routes]
        yield "humming" + "-pdl" * pdl, first_checked(model, scheme, x, routes, calls)


PEERS = {peer.__name__: peer for peer in (kgen, products, vllm, humming)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="+", choices=PEERS)
    parser.add_argument("--only", default="", help="a regex on 'model,tokens,scheme'")
    parser.add_argument("--warm", action="store_true", help="only compile")
    args = parser.parse_args()
    config = vllm_module("config") if {"vllm", "humming"} & {*args.peers} and has_vllm() else None
    with torch.no_grad(), config.set_current_vllm_config(config.VllmConfig()) if config else nullcontext():
        layers = [(name, model, scheme) for name, model in MODELS.items() for scheme in model.schemes]
        for (name, model, scheme), m in product(layers, TOKENS):
            if not re.search(args.only, label := f"{name},{m},{scheme}"):
                continue
            routes = [tuple(uniform(m, model.experts).topk(model.top_k)) for _ in range(24 if m < 128 else 3)]
            for peer in args.peers:
                try:
                    for variant, calls in PEERS[peer](model, scheme, normal(m, model.hidden), routes):
                        calls[0]()
                        if not args.warm:
                            print(label, variant, f"{microseconds(calls):.1f}", sep=",", flush=True)
                except Exception as error:  # one peer's refusal must not end a long run
                    print(f"{peer} failed on {label}: {error!r:.300}", file=sys.stderr)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
