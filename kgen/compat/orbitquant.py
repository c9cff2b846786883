"""OrbitQuant's W4A4 kernels."""

from __future__ import annotations

import math
from functools import lru_cache

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_float_type, checked_tensor
from kgen.common.sizes import MAX_K, MAX_N, checked_size, float_name
from kgen.common.tensors import check_range, from_nibbles, to_nibbles
from kgen.compat import _borrow
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.formats.activations.rotated import NORM_EPS, quantize_rotated
from kgen.jit.driver import Gpu
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import RotateSpec
from kgen.quant import reference
from kgen.quant.plain import PlainWeight
from kgen.runtime import arguments
from kgen.runtime.devices import gpu_for
from kgen.runtime.prologue import LonePrologue, lone

__all__ = ["matmul_packed_w4a4_int8", "quantize_activations_packed_w4"]

_UINT8, _INT8, _FLOAT32 = (torch.uint8,), (torch.int8,), (torch.float32,)
_INDEX_NAMES = {torch.int32: "int", torch.int64: "i64"}
_INDICES = tuple(_INDEX_NAMES)


def matmul_packed_w4a4_int8(
    packed_activations: torch.Tensor,
    packed_weight_indices: torch.Tensor,
    token_norms: torch.Tensor,
    row_norms: torch.Tensor,
    activation_codes: torch.Tensor,
    weight_codes: torch.Tensor,
    *,
    activation_scale: float,
    weight_scale: float,
    out_features: int,
    in_features: int,
    bias: torch.Tensor | None = None,
    output_dtype: torch.dtype = torch.bfloat16,
    tile_m: object = None,
    tile_n: object = None,
    async_packed: object = None,
) -> torch.Tensor:
    """Multiplies nibbles [..., K / 2] by a flat row-major weight of nibbles, each through its int8 codebook.

    Even k is the low nibble. kgen picks its own tiles, and ignores `tile_m`, `tile_n` and `async_packed`.
    """
    n = checked_size("out_features", out_features, 1, MAX_N)
    k = checked_size("in_features", in_features, 1, MAX_K)
    x = _borrow.checked_tokens("packed_activations", packed_activations, _UINT8)
    (device, tokens, width), row_bytes = _borrow.geometry(x), (k + 1) // 2
    if width != row_bytes:
        raise ArgumentError(f"packed_activations must have shape [..., {row_bytes}]; got {list(x.shape)}")
    w = _weight_rows(packed_weight_indices, n, k, device)
    token_norms = _borrow.checked_scales("token_norms", token_norms, tokens, device)
    row_norms = _borrow.checked_scales("row_norms", row_norms, (n,), device)
    activation_codes = checked_tensor("activation_codes", activation_codes, _INT8, (16,), device)
    weight_codes = checked_tensor("weight_codes", weight_codes, _INT8, (16,), device)
    if bias is not None:
        bias = checked_tensor("bias", bias, FLOATS, (n,), device)
    checked_float_type("output_dtype", output_dtype)
    weight_step = _borrow.checked_float32("weight_scale", weight_scale)
    token_step = _borrow.checked_float32("activation_scale", activation_scale)
    product = _borrow.checked_float32("weight_scale * activation_scale", weight_step * token_step)

    gpu = gpu_for(device)
    if gpu is None:
        step, activation_step = torch.tensor([weight_step, token_step], dtype=torch.float32)
        coding = {"codebook": weight_codes, "activation_codebook": activation_codes}
        coding |= {"step": step, "activation_step": activation_step}
        plain = PlainWeight(
            Format("w4a4"), from_nibbles(w.view(n, row_bytes), k), row_norms.float().flatten(), **coding
        )
        return reference.linear(Activation(x, token_norms.float(), plain.format, output_dtype), plain, bias)
    codebook, token_codebook = _borrow.aligned(weight_codes), _borrow.aligned(activation_codes)
    weights = arguments.weights(w, row_norms, codebook=codebook, token_codebook=token_codebook, step=product)
    plan = _borrow.rows_plan(gpu, "w4a4", n, k, _borrow.rows_storage(w, row_bytes), output_dtype)
    return plan.multiply(weights, x, token_norms, bias)


def _weight_rows(value: object, n: int, k: int, device: torch.device) -> torch.Tensor:
    """The weight with each row starting on a byte, as it already is unless K is odd."""
    w = checked_tensor("packed_weight_indices", value, _UINT8, None, device)
    flat, rows = ((n * k + 1) // 2,), (n, (k + 1) // 2)
    if w.shape == flat:
        if k % 2:
            return to_nibbles(from_nibbles(w, n * k).view(n, k)).contiguous()
    elif w.shape != rows:
        raise ArgumentError(
            f"packed_weight_indices must have shape {list(flat)} or {list(rows)}; got {list(w.shape)}"
        )
    return w.contiguous()


def quantize_activations_packed_w4(
    x: torch.Tensor,
    permutation: torch.Tensor,
    signs: torch.Tensor,
    boundaries: torch.Tensor,
    *,
    eps: float = NORM_EPS,
    inv_sqrt_block: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Normalizes and rotates each token. Returns its nibbles, [..., K / 2], and its float32 norm, [...].

    `inv_sqrt_block` also gives the size of the Hadamard blocks. `boundaries` must ascend.
    """
    x = _borrow.checked_tokens("x", x, FLOATS)
    device, k = x.device, x.shape[-1]
    permutation = checked_tensor("permutation", permutation, _INDICES, (k,), device).contiguous()
    signs = checked_tensor("signs", signs, _INT8, (k,), device).contiguous()
    boundaries = checked_tensor("boundaries", boundaries, _FLOAT32, (15,), device).contiguous()
    eps, gain = _borrow.checked_float32("eps", eps), _borrow.checked_float32("inv_sqrt_block", inv_sqrt_block)
    size = _block_size(gain, k)

    gpu = gpu_for(device)
    if gpu is None:
        check_range("permutation", permutation, 0, k - 1)
        codes, norms = quantize_rotated(x, permutation, signs, boundaries, size, gain, eps)
        return to_nibbles(codes).contiguous(), norms
    rotate = _rotator(gpu, k, size, x.dtype, permutation.dtype)
    tables = {
        "permutation": permutation.data_ptr(),
        "signs": signs.data_ptr(),
        "boundaries": boundaries.data_ptr(),
    }
    packed, norms = rotate(x, {**tables, "eps": eps, "gain": gain})
    return packed.contiguous(), norms


@lru_cache(maxsize=1024)
def _block_size(inv_sqrt_block: float, k: int) -> int:
    for size in (1 << bits for bits in range((k & -k).bit_length())):
        if math.isclose(inv_sqrt_block, size**-0.5, rel_tol=0.01):
            return size
    raise ArgumentError(
        f"inv_sqrt_block must be 1 / sqrt of a power of two that divides K = {k}; got {inv_sqrt_block}"
    )


@lru_cache(maxsize=1024)
def _rotator(gpu: Gpu, k: int, size: int, dtype: torch.dtype, index: torch.dtype) -> LonePrologue:
    problem = Problem(Format("w4a4"), 1, k, gpu.arch, float_name("x", dtype))
    return lone(gpu, RotateSpec(gpu.arch, k, size, problem.dtype, _INDEX_NAMES[index]), problem)
