"""How long a specialization should take, in microseconds."""

from __future__ import annotations

from kgen.formats import ceil_div
from kgen.spec import MmaSpec, Spec

_DECODE = {"bytes": 0.3, "signed": 2.0, "codebook": 7.0, "unsigned": 4.5}


def estimate(spec: Spec, m: int, sms: int) -> float:
    layer, scheme = spec.layer, spec.layer.scheme
    blocks = ceil_div(m, spec.tokens) * ceil_div(layer.n, spec.channels) * spec.split
    share = ceil_div(blocks, sms)
    k = layer.k / spec.split
    operand_bytes = k * scheme.operand_bytes
    dram = layer.n * layer.weight_row_bytes / 3.0e6
    pair = 1 if isinstance(spec, MmaSpec) else spec.pair
    loads = (spec.channels * k * scheme.bits / 8 + min(m, spec.tokens) * operand_bytes / pair) / 55e3
    rate = 8192 * 1750 * (0.55 if isinstance(spec, MmaSpec) else 0.95)
    tensor = max(spec.tokens, 8 if isinstance(spec, MmaSpec) else 32) * spec.channels * operand_bytes / rate
    decode = spec.channels * operand_bytes / 128 * _DECODE[scheme.decoder] / (3 * 1750)
    decode *= max(
        1.0,
        256
        / (spec.threads if isinstance(spec, MmaSpec) else 128 * spec.warpgroups)
        / min(share, spec.resident),
    )
    epilogue = spec.tokens * spec.channels / 30e3 * (1 if spec.staging else 2)
    busy = share * (max(loads, tensor, decode) + 0.15 * (loads + tensor + decode) + epilogue)
    fixed = 1.2 + 0.6 * (spec.split > 1) + 0.5 * (spec.resident == 1) + 0.3 * ceil_div(share, spec.resident)
    fixed += 1.2 * (layer.preparation is not None and not spec.fused) + 0.4 * spec.fused * share
    return fixed + max(dram, busy) + 0.3 * min(dram, busy) - 0.1 * bool(spec.prefetch)
