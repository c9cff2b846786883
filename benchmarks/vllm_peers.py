"""Adapters for vLLM's own kernels, called as its layers call them, each checked against a float product.

A variant named "-sym" has no zero points, and one named "-fp8" takes FP8 tokens where the case says int8.
Machete and Marlin start from bf16 tokens as they are. The others have a "/layer" variant that does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import torch
from peers import FP8, Variants, checked, int8, normal, uniform
from suite import GROUP, WEIGHT_BITS, Case
from vllm_kernels import Quantizer, fp8_block_quantizer, vllm_module

if TYPE_CHECKING:
    from vllm.scalar_type import ScalarType

# For each scheme, whether each variant is symmetric. A case with zero points also faces the cheaper kernel.
MACHETE_SYMMETRIES = {"w4a16": (False, True), "w4a16-sym": (True,), "w8a16": (False, True)}
MARLIN_SYMMETRIES = MACHETE_SYMMETRIES | {"w8a16": (True,)}  # it takes zero points at 4 bits only


def ops() -> ModuleType:
    return vllm_module("_custom_ops")


class Grouped(NamedTuple):
    codes: torch.Tensor  # [n, k]
    scales: torch.Tensor  # [k / GROUP, n]
    zeros: torch.Tensor  # [k / GROUP, n]

    @classmethod
    def random(cls, n: int, k: int, bits: int, symmetric: bool = False) -> Grouped:
        integers = partial(torch.randint, device="cuda", dtype=torch.int32)
        middle, spread = 1 << bits - 1, 0 if symmetric else 2
        zeros = integers(middle - spread, middle + spread + 1, (k // GROUP, n))
        return cls(integers(0, 1 << bits, (n, k)), ((uniform(k // GROUP, n) + 1) / middle).bfloat16(), zeros)

    def times(self, x: torch.Tensor) -> torch.Tensor:
        steps = self.codes.unflatten(1, (-1, GROUP)) - self.zeros.T[..., None]
        return x.float() @ (steps * self.scales.T[..., None].float()).flatten(1).T


def packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """GPTQ's [k * bits / 32, n] words, stored by columns."""
    small = codes.to(torch.uint8)
    return (small if bits == 8 else small[:, ::2] | small[:, 1::2] << 4).contiguous().view(torch.int32).T


def code_type(bits: int, symmetric: bool) -> ScalarType:
    types = vllm_module("scalar_type").scalar_types
    return getattr(types, f"uint{bits}b{1 << bits - 1}" if symmetric else f"uint{bits}")


def clones(copies: int, *tensors: torch.Tensor | None) -> list[list[torch.Tensor | None]]:
    return [[None if each is None else each.clone() for each in tensors] for _ in range(copies)]


def machete(case: Case, copies: int) -> Variants:
    for symmetric in MACHETE_SYMMETRIES.get(case.scheme, ()):
        x, bits = normal(case.m, case.k), WEIGHT_BITS[case.base]
        w, kind = Grouped.random(case.n, case.k, bits, symmetric), code_type(bits, symmetric)
        words = ops().machete_prepack_B(packed(w.codes, bits), x.dtype, kind, x.dtype)
        mm = partial(ops().machete_mm, x, b_type=kind, b_group_size=GROUP)
        weights = clones(copies, words, w.scales, None if symmetric else -w.scales * w.zeros)
        calls = [partial(mm, q, b_group_scales=s, b_group_zeros=z) for q, s, z in weights]
        yield "machete" + "-sym" * symmetric, checked(calls, w.times(x), 0.015)


def marlin_tensors(w: Grouped, bits: int, symmetric: bool) -> list[torch.Tensor | None]:
    marlin_utils = vllm_module("model_executor.layers.quantization.utils.marlin_utils")
    n, k = w.codes.shape
    return [
        ops().gptq_marlin_repack(packed(w.codes, bits).contiguous(), size_k=k, size_n=n, num_bits=bits),
        marlin_utils.marlin_permute_scales(w.scales, k, n, GROUP),
        None if symmetric else marlin_utils.marlin_zero_points(w.zeros, k // GROUP, n, bits),
    ]


def marlin_locks(device: torch.device) -> torch.Tensor:
    count = 4 * torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(count, dtype=torch.int32, device=device)


def marlin(case: Case, copies: int) -> Variants:
    _, scheme, m, n, k = case
    if scheme in ("fp8a16", "mxfp8"):
        yield from marlin_fp8(case, copies)
    for symmetric in MARLIN_SYMMETRIES.get(scheme, ()):
        x, bits = normal(m, k), WEIGHT_BITS[case.base]
        w = Grouped.random(n, k, bits, symmetric)
        rest = marlin_locks(x.device), code_type(bits, symmetric), m, n, k
        weights = clones(copies, *marlin_tensors(w, bits, symmetric))
        mm = partial(ops().marlin_gemm, x, None, use_fp32_reduce=True)
        calls = [partial(mm, q, None, s, None, z, *rest) for q, s, z in weights]
        yield "marlin" + "-sym" * symmetric, checked(calls, w.times(x), 0.015)


def marlin_fp8(case: Case, copies: int) -> Variants:
    """It has no blocks: vLLM repeats their scales for each row, in bf16."""
    _, scheme, m, n, k = case
    utils = "model_executor.layers.quantization.utils.marlin_utils"
    permute, fp8_utils = vllm_module(utils).marlin_permute_scales, vllm_module(f"{utils}_fp8")
    size, finish = GROUP, fp8_utils.fp8_fused_exponent_bias_into_scales
    if scheme == "mxfp8":
        size, finish = 32, fp8_utils.mxfp8_marlin_process_scales
    x, w = normal(m, k), (normal(n, k) * 64).to(FP8)
    scales = (3 * uniform(k // size, n) - 8).floor().exp2().bfloat16()
    words = ops().gptq_marlin_repack(
        packed(w.view(torch.uint8), 8).contiguous(), size_k=k, size_n=n, num_bits=8
    )
    rest = marlin_locks(x.device), vllm_module("scalar_type").scalar_types.float8_e4m3fn, m, n, k
    mm = partial(ops().marlin_gemm, x, None, use_fp32_reduce=True)
    weights = clones(copies, words, finish(permute(scales, k, n, size)))
    calls = [partial(mm, q, None, s, None, None, *rest) for q, s in weights]
    yield "marlin", checked(calls, x.float() @ (w.float() * scales.T.repeat_interleave(size, 1)).T, 0.015)


def with_layer(
    name: str,
    x: torch.Tensor,
    quantize: Quantizer,
    products: list[Callable[[torch.Tensor, torch.Tensor], torch.Tensor]],
    want: torch.Tensor,
) -> Variants:
    """The products alone, then with the quantization of x."""
    xq, xs, *_ = quantize(x)
    yield name, checked([partial(mm, xq, xs) for mm in products], want, 0.06)
    yield f"{name}/layer", checked([lambda mm=mm: mm(*quantize(x)[:2]) for mm in products], want, 0.06)


def scaled_mm(w: torch.Tensor, ws: torch.Tensor, xq: torch.Tensor, xs: torch.Tensor) -> torch.Tensor:
    return ops().cutlass_scaled_mm(xq, w.T, xs, ws, torch.bfloat16)


def cutlass_int8(case: Case, copies: int) -> Variants:
    if case.scheme != "w8a8":
        return
    x, w, ws = normal(case.m, case.k), int8(case.n, case.k), (uniform(case.n, 1) + 1) / 64
    products = [partial(scaled_mm, *each) for each in clones(copies, w, ws)]
    yield from with_layer("cutlass-int8", x, ops().scaled_int8_quant, products, x.float() @ (w * ws).T)


def cutlass_fp8(case: Case, copies: int) -> Variants:
    _, scheme, m, n, k = case
    if scheme != "fp8":
        return
    x, w, ws = normal(m, k), (normal(n, k) * 64).to(FP8), (uniform(-(-n // GROUP), k // GROUP) + 1) / 128
    want = x.float() @ (w.float() * ws.repeat_interleave(GROUP, 0)[:n].repeat_interleave(GROUP, 1)).T
    products = [partial(scaled_mm, q, s.T) for q, s in clones(copies, w, ws)]
    yield from with_layer("cutlass-fp8-block", x, fp8_block_quantizer(tma_aligned=False), products, want)


def cutlass_w4a8(case: Case, copies: int) -> Variants:
    """vLLM's only W4A8 on Hopper: FP8 tokens, and FP8 scales in groups of 128 beside the channels' own."""
    if case.scheme not in ("w4a8", "w4a8-g128", "w4afp8"):
        return
    x, w, ws = normal(case.m, case.k), Grouped.random(case.n, case.k, 4, True), uniform(case.n, 1) + 1
    w = w._replace(scales=w.scales.to(FP8))
    words = ops().cutlass_encode_and_reorder_int4b(packed(w.codes - 8 & 15, 4))

    def mm(q: torch.Tensor, s: torch.Tensor, xq: torch.Tensor, xs: torch.Tensor) -> torch.Tensor:
        return ops().cutlass_w4a8_mm(xq, q, s, GROUP, ws, xs)

    products = [partial(mm, *each) for each in clones(copies, words, ops().cutlass_pack_scale_fp8(w.scales))]
    quantize = partial(ops().scaled_fp8_quant, use_per_token_if_dynamic=True)
    yield from with_layer("cutlass-w4a8-fp8", x, quantize, products, w.times(x) * ws.T)


VLLM_PEERS = {peer.__name__: peer for peer in (machete, marlin, cutlass_int8, cutlass_fp8, cutlass_w4a8)}
