"""Adapters that call each peer through its public API.

An adapter takes a case and a number of weight copies and yields (variant, calls). A variant that
ends in "/layer" starts from bf16 activations and includes their quantization; the rest start from
activations as the GEMM takes them: already quantized, or bf16 where the scheme leaves them so.
"""

from __future__ import annotations

import copy
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from suite import FURTHER_SCHEMES, GROUP, WEIGHT_BITS, Case, takes_fp8
from timing import Call
from vllm_kernels import Quantizer, fp8_block_quantizer, has_vllm

if TYPE_CHECKING:
    from kgen import Weight

Variants = Iterator[tuple[str, list[Call]]]
FP8 = torch.float8_e4m3fn
HUMMING_FLOATS: dict[str, dict[str, object]] = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp8": {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8": {"dtype": "float8e4m3", "group_size": GROUP, "group_size_n": GROUP},
    "fp8a16": {"dtype": "float8e4m3", "group_size": GROUP, "group_size_n": GROUP},
}
HUMMING_SCHEMES = {*WEIGHT_BITS, *FURTHER_SCHEMES, "w4a16-sym"} - {"w4a4", "nf4"}  # it has no codebooks
ORBITQUANT_NATIVE_K = 512, 1024, 2048, 4096, 8192, 16384  # what its CUDA quantizer takes


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def int8(*shape: int) -> torch.Tensor:
    return (normal(*shape) * 32).round().clamp(-127, 127).to(torch.int8)


def uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda")


def nibbles(*shape: int) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def cublas_bf16(case: Case, copies: int) -> Variants:
    """The unquantized layer. It has more bytes a weight, so fewer copies keep it cold."""
    copies = max(2, -(-copies * case.weight_bytes // (2 * case.n * case.k)))
    x = normal(case.m, case.k)
    yield "cublas-bf16", [partial(torch.mm, x, normal(case.n, case.k).T) for _ in range(copies)]


def pytorch(case: Case, copies: int) -> Variants:
    _, scheme, m, n, k = case
    if scheme == "w8a8" and m > 16:  # int32 out and no scales: less work than a real layer
        x = int8(m, k)
        yield "torch-int-mm", [partial(torch._int_mm, x, int8(n, k).T) for _ in range(copies)]
    if scheme in ("w4a16", "w4a16-sym") and m <= 64:
        x, scales = normal(m, k), normal(k // GROUP, n, 2)
        packed = torch._convert_weight_to_int4pack(nibbles(n, k // 2), 8)
        mm = torch._weight_int4pack_mm
        yield "torch-int4", [partial(mm, x, packed.clone(), GROUP, scales.clone()) for _ in range(copies)]
    if scheme == "fp8" and m % 4 == 0 and n % GROUP == 0:
        x, xs = (normal(m, k) * 100).to(FP8), uniform(k // GROUP, m).T
        w, ws = (normal(n, k) * 100).to(FP8), uniform(n // GROUP, k // GROUP).T
        mm = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        yield "cublaslt-fp8-block", [partial(mm, x, w.clone().T, xs, ws) for _ in range(copies)]


@lru_cache(maxsize=1)
def humming_layer(scheme: str, n: int, k: int) -> torch.nn.Module:
    return humming_layer_of(scheme, normal(-(-n // GROUP) * GROUP if scheme == "fp8" else n, k))


def humming_schemas(scheme: str) -> tuple[dict[str, object], dict[str, object] | None]:
    """Of the weights, and of the tokens unless they stay bf16."""
    case = Case("", scheme, 1, 1, 1)
    weight: dict[str, object] = {"dtype": f"int{WEIGHT_BITS[case.base]}"}
    if case.base in HUMMING_FLOATS:
        weight = dict(HUMMING_FLOATS[case.base])
    elif case.base.endswith("a16"):
        symmetric = case.options.get("symmetric") or case.base == "w1a16"
        weight |= {"group_size": GROUP, "has_zero_point": not symmetric}
    elif case.base == "w4afp8" or "group_size" in case.options:
        weight |= {"group_size": GROUP}
    if not case.quantizes_tokens:
        return weight, None
    if not takes_fp8(scheme):
        return weight, {"dtype": "int8"}
    return weight, {"dtype": "float8e4m3"} | ({"group_size": GROUP} if scheme == "fp8" else {})


def humming_layer_of(scheme: str, floats: torch.Tensor, bias: torch.Tensor | None = None) -> torch.nn.Module:
    """`floats` is a weight or a stack of experts."""
    from humming.layer import HummingLayer

    *experts, n, k = floats.shape
    settings = {"has_bias": bias is not None, "torch_dtype": torch.bfloat16}
    layer = HummingLayer(n, k, *humming_schemas(scheme), 128, 128, *experts, **settings).cuda()
    layer.load_from_unquantized(floats)
    if bias is not None:
        layer.load_from_tensors({"bias": bias})
    layer.transform()
    return layer


def humming_weights(layer: torch.nn.Module, copies: int) -> list[dict[str, torch.Tensor]]:
    names = ("weight", "weight_scale", "weight_scale_2", "zero_point", "bias")
    tensors = {name: getattr(layer, name) for name in names if getattr(layer, name, None) is not None}
    return [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(copies)]


def humming(case: Case, copies: int) -> Variants:
    """Humming's own choice of tiles, as shipped and with PDL forced on."""
    from humming.forward import humming_forward, may_quant_input
    from humming.tune import get_heuristics_config

    if case.scheme not in HUMMING_SCHEMES:
        return
    layer = humming_layer(case.scheme, case.n, case.k)
    config, weights = layer.humming_config, humming_weights(layer, copies)
    x = normal(case.m, case.k)
    xq, xs = may_quant_input(config, x)
    for name, pdl in (("humming", False), ("humming-pdl", True)):
        tuning = dict(get_heuristics_config(config, case.m)) | ({"use_pdl": True} if pdl else {})
        run = partial(humming_forward, config, locks=layer.locks, tuning_config=json.dumps(tuning))
        yield name, [partial(run, xq, input_scale=xs, **w) for w in weights]
        if case.quantizes_tokens:
            yield f"{name}/layer", [partial(run, x, use_pdl=pdl or None, **w) for w in weights]


def deep_gemm(case: Case, copies: int) -> Variants:
    import deep_gemm as dg

    if case.scheme != "fp8":
        return
    x, floats, out = normal(case.m, case.k), normal(case.n, case.k), normal(case.m, case.n)
    wq, ws = dg.utils.per_block_cast_to_fp8(floats, use_ue8m0=False)
    weights = [(wq.clone(), ws.clone()) for _ in range(copies)]

    def cast(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        xq, xs = dg.utils.per_token_cast_to_fp8(x, use_ue8m0=False)
        return xq, dg.utils.get_mn_major_tma_aligned_tensor(xs)

    def layer(quantize: Quantizer, w: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        dg.fp8_gemm_nt(quantize(x), w, out, compiled_dims="nk")
        return out

    names, quantized = {False: "deepgemm", True: "deepgemm-pdl"}, cast(x)
    for pdl, name in names.items():
        dg.set_pdl(pdl)
        yield name, [partial(dg.fp8_gemm_nt, quantized, w, out, compiled_dims="nk") for w in weights]
    # Its own cast is a chain of PyTorch operators, which no server runs, so vLLM's kernel is preferred.
    quantize, suffix = (fp8_block_quantizer(tma_aligned=True), "") if has_vllm() else (cast, "-torch-cast")
    want = x.float() @ floats.float().T
    for pdl, name in names.items():
        dg.set_pdl(pdl)
        yield f"{name}{suffix}/layer", checked([partial(layer, quantize, w) for w in weights], want, 0.06)


def orbitquant(case: Case, copies: int) -> Variants:
    """Its CUDA kernel (a one-off build of 150 s), and its Triton paths for many rows."""
    from orbitquant.kernels import triton_cuda
    from orbitquant.kernels.triton_int8_gemm import matmul_int8_scaled_with_triton

    _, scheme, m, n, k = case
    if scheme == "w8a8" and m > 16:
        x, xs, ws = int8(m, k), uniform(m), uniform(n)
        mm = matmul_int8_scaled_with_triton
        yield "triton-int8", [partial(mm, x, int8(n, k), xs, ws) for _ in range(copies)]
    if scheme != "w4a4":
        return
    paths = {"orbitquant": orbitquant_extension().matmul_packed_w4a4_int8}
    if m > 16:
        paths["orbitquant-triton"] = triton_cuda.matmul_packed_w4a4_fused_with_triton
        paths["orbitquant-int-mm"] = triton_cuda.matmul_packed_w4a4_with_int_mm
    variants = dict(w4a4_calls(case, copies, paths))
    yield from variants.items()
    quantize = partial(orbitquant_quantizer(k), normal(m, k))
    for name, calls in variants.items():
        yield f"{name}/layer", [partial(on_fresh_codes, quantize, call) for call in calls]


def orbitquant_quantizer(k: int) -> Quantizer:
    """Its CUDA kernel where that takes K, and otherwise its Triton ones."""
    from orbitquant.codebooks.lloyd_max import get_codebook
    from orbitquant.kernels.triton_cuda import quantize_activations_packed_w4_with_triton
    from orbitquant.rotations import RPBHRotation

    rotation, codebook = RPBHRotation(k), get_codebook(k, 4)
    constants = {  # in the types that it would otherwise convert them to on every call
        "permutation": rotation.permutation.to("cuda", torch.int32),
        "signs": rotation.signs.to("cuda", torch.int8),
        "boundaries": codebook.boundaries.to("cuda", torch.float32),
    }
    if k in ORBITQUANT_NATIVE_K:
        return partial(
            orbitquant_extension().quantize_activations_packed_w4, **constants, inv_sqrt_block=k**-0.5
        )
    settings = {"rotation": rotation, "codebook": codebook, "eps": 1e-12, "constant_tensors": constants}
    return partial(quantize_activations_packed_w4_with_triton, **settings)


def on_fresh_codes(quantize: Callable[[], tuple[torch.Tensor, ...]], call: partial) -> torch.Tensor:
    """One of `w4a4_calls`, with its tokens and their norms from `quantize`."""
    (codes, norms), (_, w, _, *rest) = quantize(), call.args
    return call.func(codes, w, norms, *rest, **call.keywords)


def w4a4_calls(case: Case, copies: int, paths: dict[str, Callable[..., torch.Tensor]]) -> Variants:
    _, _, m, n, k = case
    x, codes = nibbles(m, k // 2), int8(16)
    rest = uniform(m), uniform(n).bfloat16(), codes, codes.flip(0)
    sizes = {"activation_scale": 0.03, "weight_scale": 0.04, "out_features": n, "in_features": k}
    weights = [nibbles(n * k // 2) for _ in range(copies)]
    for name, path in paths.items():
        calls: list[Call] = [partial(path, x, w, *rest, **sizes) for w in weights]
        if name.startswith("kgen"):
            rows = decoded(x, codes) * rest[0][:, None]
            columns = decoded(weights[0].view(n, -1), codes.flip(0)) * rest[1][:, None]
            checked(calls[:1], rows @ columns.T * (0.03 * 0.04), 0.004)
        yield name, calls


def decoded(packed: torch.Tensor, codebook: torch.Tensor) -> torch.Tensor:
    return codebook.float()[torch.stack((packed & 15, packed >> 4), -1).flatten(1).int()]


@lru_cache(maxsize=1)
def orbitquant_extension() -> ModuleType:
    if not importlib.util.find_spec("orbitquant_packed_matmul"):
        from orbitquant.kernels.provision import build_native_kernel_package_jit

        sys.path.insert(0, str(build_native_kernel_package_jit()))
    return importlib.import_module("orbitquant_packed_matmul")


def checked(calls: list[Call], want: torch.Tensor, tolerance: float) -> list[Call]:
    """`calls`, once a graph of them has overwritten poisoned outputs with the right answer."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls[:3]]
    for output in outputs:
        output.fill_(torch.nan)
    graph.replay()
    for output in outputs:
        error = (output.float() - want).norm() / want.norm()
        if not error < tolerance:
            raise ArithmeticError(f"wrong answer: relative error {error:.3g}")
    return calls


def kgen_weight(case: Case) -> Weight:
    from kgen import Weight, quantize

    floats = normal(case.n, case.k)
    if case.scheme != "w4a16-actorder":
        return quantize(floats, case.base, **case.options)
    integers, groups = partial(torch.randint, device=floats.device), (case.n, case.k // GROUP)
    g_idx = torch.randperm(case.k, device=floats.device) // GROUP
    scales = (normal(*groups).abs() + 1) / 8
    return Weight.from_codes(
        case.base, integers(16, floats.shape), scales, integers(6, 11, groups), g_idx=g_idx
    )


def own_tolerance(scheme: str) -> float:
    """The rounding of the tokens, and as much again where kernels round the scaled weights too."""
    if takes_fp8(scheme):
        return 0.05 if scheme == "w4afp8-fast" else 0.04
    return {"w4a4": 0.13, "w4a8-g128": 0.02, "w2a8-g128": 0.02}.get(scheme, 0.015)


def kgen(case: Case, copies: int) -> Variants:
    from kgen import linear, quantize_activation

    x, first = normal(case.m, case.k), kgen_weight(case)
    weights = [copy.deepcopy(first) for _ in range(copies)]
    check = partial(checked, want=x.float() @ first.dequantize().T, tolerance=own_tolerance(case.scheme))
    if not case.quantizes_tokens:
        yield "kgen", check([partial(linear, x, w) for w in weights])
        return
    xq = quantize_activation(x, first)
    yield "kgen", check([partial(linear, xq, w) for w in weights])
    yield "kgen/layer", check([partial(linear, x, w) for w in weights])
    if case.suite == "orbit":
        from kgen.compat.orbitquant import matmul_packed_w4a4_int8

        yield from w4a4_calls(case, copies, {"kgen-compat": matmul_packed_w4a4_int8})


PEERS = {peer.__name__: peer for peer in (kgen, cublas_bf16, pytorch, humming, deep_gemm, orbitquant)}
