"""Adapters for the expert cases, in the manner of peers.py.

Each call has a random routing of its own, the same for every library, so that the experts it reads are cold.
Rows arrive sorted by expert, quantized, and in the layout that each library wants: none of that is timed.
"""

from __future__ import annotations

import copy
import json
from functools import partial
from itertools import cycle, product

import peers
import torch
from peers import Variants
from suite import Case, format_of
from timing import Call, copies_needed

PEER_TOLERANCE = 0.15  # against the unquantized weights: 4-bit rounding is 0.12, a wrong expert 1.4


def routings(case: Case, count: int, device: torch.device) -> list[torch.Tensor]:
    """For each call, the expert of each row, in rising order."""
    chosen = torch.randint(case.experts, (count, case.m), generator=torch.Generator().manual_seed(0))
    return list(chosen.sort().values.to(device))


def offsets_of(routing: torch.Tensor, experts: int) -> torch.Tensor:
    return torch.bincount(routing + 1, minlength=experts + 1).cumsum(0).int()


def stacks_needed(case: Case, calls: int) -> int:
    return min(calls, copies_needed(case.experts * case.matrix_bytes))


def expected(x: torch.Tensor, weights: torch.Tensor, routing: torch.Tensor) -> torch.Tensor:
    rows = x.split(torch.bincount(routing, minlength=len(weights)).tolist())
    return torch.cat([own.float() @ weight.float().T for own, weight in zip(rows, weights)])


def ready(
    calls: list[Call], want: torch.Tensor, tolerance: float, rows: torch.Tensor | slice = slice(None)
) -> list[Call]:
    """`calls`, each run once since its routing may need a kernel of its own, and the first one checked."""
    for call in calls:
        call()
    error = (calls[0]().flatten(0, -2)[rows].float() - want).norm() / want.norm()
    if not error < tolerance:
        raise ArithmeticError(f"wrong answer: relative error {error:.3g}")
    return calls


def kgen(case: Case, count: int) -> Variants:
    from kgen import grouped_linear, quantize, quantize_activation

    x = peers.normal(case.m, case.k)
    first = quantize(peers.normal(case.experts, case.n, case.k), format_of(case.scheme))
    stacks = [copy.deepcopy(first) for _ in range(stacks_needed(case, count))]
    routes = routings(case, count, x.device)
    given = quantize_activation(x, first) if case.quantizes_tokens else x
    calls = [
        partial(grouped_linear, given, w, offsets_of(routing, case.experts))
        for routing, w in zip(routes, cycle(stacks))
    ]
    yield "kgen", ready(calls, expected(x, first.dequantize(), routes[0]), peers.own_tolerance(case.scheme))


def humming(case: Case, count: int) -> Variants:
    """Its two layouts that take unpadded rows, each as shipped and with PDL forced on."""
    from humming.forward import humming_forward, may_quant_input
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    x, floats = peers.normal(case.m, case.k), peers.normal(case.experts, case.n, case.k)
    layer, routes = peers.humming_layer_of(case.scheme, floats), routings(case, count, x.device)
    config, stacks = layer.humming_config, peers.humming_weights(layer, stacks_needed(case, count))
    (xq, xs), want = may_quant_input(config, x), expected(x, floats, routes[0])
    names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
    for layout, pdl in product(("grouped_contiguous", "indexed"), (False, True)):
        tuning = dict(get_heuristics_config(config, case.m, gemm_type=layout))
        tuning |= {"use_pdl": True} if pdl else {}
        settings = {"compute_config": json.dumps({"gemm_type": layout}), "tuning_config": json.dumps(tuning)}
        run = partial(humming_forward, config, xq, input_scale=xs, locks=layer.locks, **settings)
        calls: list[Call] = []
        for routing, w in zip(routes, cycle(stacks)):
            _, *routed = generate_moe_tensors(
                routing[:, None], case.experts, layout, tuning["block_shape"][0]
            )
            calls.append(partial(run, **dict(zip(names, routed)), **w))
        yield f"humming-{layout}{'-pdl' * pdl}", ready(calls, want, PEER_TOLERANCE)


def deep_gemm(case: Case, count: int) -> Variants:
    """Its two layouts: each expert's rows padded to whole tiles, or all padded to one height."""
    import deep_gemm as dg

    if case.scheme != "fp8":
        return
    x, floats = peers.normal(case.m, case.k), peers.normal(case.experts, case.n, case.k)
    cast = [dg.utils.per_block_cast_to_fp8(weight, use_ue8m0=False) for weight in floats]
    stacks = [tuple(map(torch.stack, zip(*cast))) for _ in range(stacks_needed(case, count))]
    routes, tile = routings(case, count, x.device), dg.get_mk_alignment_for_contiguous_layout()
    want = expected(x, floats, routes[0])

    def laid_out(masked: bool, routing: torch.Tensor, w: object) -> tuple[Call, torch.Tensor]:
        """The call, and where its output holds each row."""
        counts = torch.bincount(routing, minlength=case.experts)
        heights = -(-(counts.max().expand_as(counts) if masked else counts) // tile) * tile
        padding = heights - counts
        places = torch.arange(case.m, device=x.device) + (padding.cumsum(0) - padding)[routing]
        padded = x.new_zeros(int(heights.sum()), case.k).index_copy_(0, places, x)
        (q, scales), out = dg.utils.per_token_cast_to_fp8(padded, False), x.new_empty(len(padded), case.n)
        if masked:
            q, scales, out = (each.unflatten(0, (case.experts, -1)) for each in (q, scales, out))
            gemm, layout = dg.fp8_m_grouped_gemm_nt_masked, [counts.int(), -(-case.m // case.experts)]
        else:
            indices = routing.new_full([len(padded)], -1).index_copy_(0, places, routing)
            gemm, layout = dg.m_grouped_fp8_gemm_nt_contiguous, [indices.int()]
        a = q, dg.utils.get_mn_major_tma_aligned_tensor(scales)

        def call() -> torch.Tensor:
            gemm(a, w, out, *layout)
            return out

        return call, places

    for masked, pdl in product((False, True), repeat=2):
        dg.set_pdl(pdl)
        calls, places = zip(*(laid_out(masked, routing, w) for routing, w in zip(routes, cycle(stacks))))
        name = f"deepgemm-{'masked' if masked else 'contiguous'}{'-pdl' * pdl}"
        yield name, ready(list(calls), want, PEER_TOLERANCE, places[0])


EXPERT_PEERS = {peer.__name__: peer for peer in (kgen, humming, deep_gemm)}
