"""The work behind kgen.compat.gptq: repack the weight into scratch, multiply, and add."""

from __future__ import annotations

import math
from functools import lru_cache

import torch

from kgen.common.bit_stream import from_words
from kgen.common.checks import checked_output, checked_tensor
from kgen.common.sizes import MAX_M, ceil_div, checked_size, round_up
from kgen.compat import _borrow
from kgen.errors import ArgumentError
from kgen.formats import Format
from kgen.jit.driver import Gpu
from kgen.kernels.compat import AddTermsSpec, RepackGptqSpec, SplitFloatsSpec, gptq_problem
from kgen.quant import reference
from kgen.quant.plain import PlainWeight
from kgen.runtime import arguments, call
from kgen.runtime.devices import gpu_for

_INT32, _FLOAT32 = (torch.int32,), (torch.float32,)
_LARGEST_GROUP = 128


def add_product(
    bits: int,
    dtype: torch.dtype,
    vec: torch.Tensor,
    mat: torch.Tensor,
    mul: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    groupsize: int,
    vec_height: int | None = None,
) -> None:
    vec = _borrow.checked_tokens("vec", vec, (dtype,))
    device, k = vec.device, vec.shape[-1]
    m = checked_size("the rows of vec", vec.numel() // k, 0, MAX_M // SplitFloatsSpec.terms)
    if dtype == torch.float16 and vec_height != k // 2:
        raise ArgumentError(f"vec_height must be K / 2 = {k // 2}; got {vec_height!r}")
    mat = checked_tensor("mat", mat, _INT32, None, device)
    shape = mat.shape
    if len(shape) != 2 or shape[0] != ceil_div(k * bits, 32):
        expected = f"[{ceil_div(k * bits, 32)}, {shape[1] if len(shape) == 2 else 'N'}]"
        raise ArgumentError(f"mat must have shape {expected} for {bits} bits and K = {k}; got {list(shape)}")
    n = shape[1]
    _borrow.check_channels("mat", n)
    checked_output("mul", mul, _FLOAT32, (*vec.shape[:-1], n), device)
    groupsize = _checked_groupsize(groupsize, k)
    groups = ceil_div(k, groupsize)
    if checked_tensor("scales", scales, _FLOAT32, None, device).shape == (n,) and groups == 1:
        scales = scales.unsqueeze(0)
    scales = checked_tensor("scales", scales, _FLOAT32, (groups, n), device)
    zeros = checked_tensor("zeros", zeros, _INT32, (groups, ceil_div(n * bits, 32)), device)
    # Larger groups become several of kgen's, which repeat one scale.
    size = None if groups == 1 else math.gcd(groupsize, _LARGEST_GROUP)
    repeats = groupsize // (size or groupsize)

    gpu = gpu_for(device)
    if gpu is None:
        mul.add_(
            reference.linear(vec, _plain(bits, size, repeats, k, mat, scales, zeros), None, torch.float32)
        )
    elif m:
        plan = _plan(gpu, bits, size, n, k, dtype)
        terms = _split(gpu, vec.reshape(m, k)) if dtype == torch.float32 else vec
        _add(gpu, plan.multiply(_repacked(plan, repeats, mat, scales, zeros), terms, None), mul, m, n)


def _checked_groupsize(groupsize: int, k: int) -> int:
    groupsize = checked_size("groupsize", groupsize, -1, 1 << 31)
    if groupsize == -1 or groupsize >= k:
        return k
    if groupsize == 0 or groupsize % 32:
        raise ArgumentError(f"groupsize must be a positive multiple of 32, K = {k} or -1; got {groupsize}")
    return groupsize


def _plain(
    bits: int,
    size: int | None,
    repeats: int,
    k: int,
    mat: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
) -> PlainWeight:
    by_group = scales, from_words(zeros, bits, mat.shape[1]).to(torch.int16) + 1
    scales, zeros = (values.repeat_interleave(repeats, 0)[: ceil_div(k, size or k)].T for values in by_group)
    format = Format(f"w{bits}a16", group_size=size, scale_bits=32)
    return PlainWeight(format, from_words(mat.T, bits, k), scales, zeros=zeros)


@lru_cache(maxsize=1024)
def _plan(gpu: Gpu, bits: int, size: int | None, n: int, k: int, dtype: torch.dtype) -> call.Plan:
    return call.plan(
        gpu, gptq_problem(gpu.arch, bits, size, n, k, "f16" if dtype == torch.float16 else "bf16")
    )


def _repacked(
    plan: call.Plan, repeats: int, mat: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor
) -> arguments.Weights:
    problem = plan.problem
    n, blocks, count = problem.n, problem.blocks, problem.groups
    codes = mat.new_empty((n, problem.weight_row_bytes), dtype=torch.uint8)
    groups = mat.new_empty((count, round_up(n, 4), 2))
    sources = [RepackGptqSpec.matrix.pack(each.data_ptr(), *each.stride()) for each in (mat, scales, zeros)]
    packed = RepackGptqSpec.params.pack(
        *sources, codes.data_ptr(), groups.data_ptr(), n, mat.shape[0], blocks, count, repeats
    )
    launch = _borrow.helper(plan.gpu, RepackGptqSpec, problem.weights.bits)
    launch(ceil_div(n, RepackGptqSpec.channels) * blocks, 1, packed)
    return arguments.weights(codes, None, groups=groups)


def _split(gpu: Gpu, vec: torch.Tensor) -> torch.Tensor:
    m, k = vec.shape
    pitch = round_up(k, 8)
    terms = vec.new_empty((SplitFloatsSpec.terms * m, pitch), dtype=torch.bfloat16)
    packed = SplitFloatsSpec.params.pack(vec.data_ptr(), *vec.stride(), terms.data_ptr(), k, pitch)
    _borrow.helper(gpu, SplitFloatsSpec)(m, ceil_div(pitch, SplitFloatsSpec.threads), packed)
    return terms if pitch == k else terms[:, :k]


def _add(gpu: Gpu, products: torch.Tensor, mul: torch.Tensor, m: int, n: int) -> None:
    out = mul.reshape(m, n)
    packed = AddTermsSpec.params.pack(
        products.data_ptr(), out.data_ptr(), *out.stride(), n, products.numel() // (m * n)
    )
    _borrow.helper(gpu, AddTermsSpec)(
        m, min(ceil_div(n, AddTermsSpec.threads), _borrow.MAX_GRID_ROWS), packed
    )
    if out.data_ptr() != mul.data_ptr():  # its strides allowed no view
        mul.copy_(out.view(mul.shape))
