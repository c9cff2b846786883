"""Checks and launches RMSNorm."""

from __future__ import annotations

from functools import lru_cache
from numbers import Real

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_tensor
from kgen.common.sizes import MAX_K, MAX_M, float_name, round_up
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.jit.driver import Gpu
from kgen.jit.program import Launch
from kgen.kernels.params import NORM
from kgen.kernels.prologues import NormSpec
from kgen.quant import reference
from kgen.runtime.arguments import STRIDED_TYPE_OF, aligned_rows
from kgen.runtime.binding import bound
from kgen.runtime.devices import CARDS
from kgen.runtime.usage import loaded_kernel
from kgen.weight import Weight

Tensor = torch.Tensor


def checked_eps(eps: object) -> float:
    if type(eps) is not float and (isinstance(eps, bool) or not isinstance(eps, Real)):
        raise ArgumentTypeError(f"eps must be a number; got {eps!r}")
    if not 0 <= (value := float(eps)) <= 1e38:
        raise ArgumentError(f"eps must be from 0 to 1e38; got {eps}")
    return value


def check_next_weight(w: object, k: int, dtype: torch.dtype, device: torch.device) -> None:
    """For `quantize_for=`, before the kernel that makes its tokens is launched."""
    if not isinstance(w, Weight):
        raise ArgumentTypeError(f"quantize_for must be a kgen.Weight; got {type(w).__name__}")
    if w._k != k:
        raise ArgumentError(f"quantize_for must have K = {k}, the result's width; got {list(w.shape)}")
    if w._device != device:
        raise ArgumentError(f"quantize_for must be on {device}, with x; got {w._device}")
    if dtype is torch.float32 and "f32" not in w._weights.activations.float_types:
        raise ArgumentTypeError(f"quantize_for must take {dtype}, the result's type; got {w._format}")


def rms_norm(
    x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, w: Weight | None
) -> tuple[Tensor | Activation, Tensor | None]:
    """The result, quantized for `w` if that takes no floats, and the sum with any residual."""
    x = checked_tensor("x", x, FLOATS)
    shape, dtype, device = x.shape, x.dtype, x.device
    if not shape or not 1 <= (k := shape[-1]) <= MAX_K:
        raise ArgumentError(f"x must have shape [..., K], with K from 1 to {MAX_K}; got {list(shape)}")
    if (m := x.numel() // k) > MAX_M:
        raise ArgumentError(f"x must have at most {MAX_M} tokens; got {m}")
    gain, eps = checked_tensor("gain", gain, FLOATS, (k,), device), checked_eps(eps)
    if residual is not None:
        residual = checked_tensor("residual", residual, (dtype,), shape, device)
    if w is not None:
        check_next_weight(w, k, dtype, device)
        w = w if w._weights.activations.quantized else None

    if (card := CARDS[device]) is None or not m:
        y, total = reference.rms_norm(x, gain, eps, residual)
        return y if w is None else bound(w).quantize_activation(y, w), total

    gpu, total, added = card.current(), None, (0, 0, 0)
    gain, gain_address, _ = aligned_rows(gain, 1, k)
    if residual is not None:
        (residual, *source), total = aligned_rows(residual, m, k), _new_rows(x)
        added = source[0], source[1], total.data_ptr()
    norm = NORM.pack(gain_address, *added, eps, STRIDED_TYPE_OF[gain.dtype])
    if w is not None:
        fused, named = bound(w).norm_quantizer(gpu, dtype)
        if fused:
            values, scales = fused(x, {**named, "norm": norm})
            return Activation._made(values, scales, w._format, dtype, w._input_key), total
    y, (x, address, pitch) = _new_rows(x), aligned_rows(x, m, k)
    _loaded(gpu, k, dtype)(m, 1, NormSpec.params.pack(address, pitch, y.data_ptr(), norm))
    return y if w is None else bound(w).quantize_activation(y, w), total


def _new_rows(x: Tensor) -> Tensor:
    """Like x, with rows that are padded to whole octets."""
    *tokens, k = x.shape
    return x.new_empty(*tokens, round_up(k, 8))[..., :k] if k % 8 else x.new_empty(*tokens, k)


@lru_cache(maxsize=1024)
def _loaded(gpu: Gpu, k: int, dtype: torch.dtype) -> Launch:
    return loaded_kernel(gpu, NormSpec(gpu.arch, k, float_name("x", dtype)))
