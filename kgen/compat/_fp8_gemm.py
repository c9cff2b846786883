"""DeepGEMM's FP8 products: dense, and grouped by expert in its two layouts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kgen import reference
from kgen.activation import Activation
from kgen.checks import FLOATS, checked_output, checked_tensor
from kgen.compat import _borrow
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import FP8_BLOCK, MAX_M, Format, ceil_div, checked_experts, checked_size
from kgen.layer import INDEXED_TOKENS
from kgen.plain import PlainLayer
from kgen.runtime import arguments
from kgen.runtime.devices import gpu_for

Pair = tuple[torch.Tensor, torch.Tensor]

_E4M3, _SCALES = (torch.float8_e4m3fn,), (torch.float32, torch.int32)


def fp8_gemm_nt(a: Pair, b: Pair, d: torch.Tensor) -> None:
    """Writes `a @ b.T` to `d`, where `a` [M, K] and `b` [N, K] are pairs of e4m3 values and their scales.

    Scales are float32 for each 128 of K, or packed UE8M0, in any strides. Those of `a` have M rows. Those
    of `b` have ceil(N / 128) rows, or N.
    """
    product = _checked(a, b, d, grouped=False)
    if not product.launched():
        d.copy_(product.by_reference(..., ...))


def m_grouped_fp8_gemm_nt_contiguous(a: Pair, b: Pair, d: torch.Tensor, m_indices: torch.Tensor) -> None:
    """Row i of `a` [M, K] meets expert `m_indices[i]` of `b` [G, N, K].

    Each run of 128 rows takes the expert of its first. Padding rows have index -1, and get arbitrary values.
    """
    product = _checked(a, b, d, grouped=True)
    if d.dim() != 2:
        raise ArgumentError(f"a[0] must have shape [M, K]; got {list(a[0].shape)}")
    checked_tensor("m_indices", m_indices, [torch.int32], d.shape[:1], d.device)
    if not product.launched("indices", m_indices, len(d)):
        for run, expert in enumerate(m_indices[::INDEXED_TOKENS].clamp(0, len(b[0]) - 1).tolist()):
            rows = slice(run * INDEXED_TOKENS, (run + 1) * INDEXED_TOKENS)
            d[rows] = product.by_reference(rows, expert)


def m_grouped_fp8_gemm_nt_masked(
    a: Pair, b: Pair, d: torch.Tensor, masked_m: torch.Tensor, expected_m: int
) -> None:
    """The first `masked_m[g]` rows of `a` [G, M, K] meet expert g of `b` [G, N, K]. No others are written.

    `expected_m`, a typical count, only chooses the kernel.
    """
    product, experts = _checked(a, b, d, grouped=True), len(b[0])
    if d.dim() != 3 or len(d) != experts:
        raise ArgumentError(f"a[0] must have shape [{experts}, M, K]; got {list(a[0].shape)}")
    checked_tensor("masked_m", masked_m, [torch.int32], (experts,), d.device)
    typical = max(1, min(checked_size("expected_m", expected_m, 0, MAX_M), d.shape[1]))
    if not product.launched("counts", masked_m, experts * typical):
        for expert, count in enumerate(masked_m.clamp_min(0).tolist()):
            d[expert, :count] = product.by_reference((expert, slice(count)), expert)


def get_mk_alignment_for_contiguous_layout() -> int:
    return INDEXED_TOKENS


class _Product(NamedTuple):
    x: torch.Tensor
    x_scales: torch.Tensor
    w: torch.Tensor
    w_scales: torch.Tensor
    d: torch.Tensor
    scale_rows: int

    def launched(self, routing: str = "offsets", routes: torch.Tensor | None = None, m: int = 0) -> bool:
        """False on the CPU, where it does nothing. `m` chooses the kernel for `routes`."""
        x, x_scales, w, w_scales, d, scale_rows = self
        gpu = gpu_for(x.device)
        if gpu is None:
            return False
        w = w.contiguous()
        *experts, n, k = w.shape
        storage = _borrow.rows_storage(w, k)
        plan = _borrow.rows_plan(gpu, "fp8", n, k, storage, d.dtype, scale_rows, *experts, routing=routing)
        weights = arguments.weights(w, w_scales, by_expert=bool(experts))
        if routes is None:
            plan.multiply(weights, x, x_scales, None, d)
        elif d.numel():
            plan.gemm(m, False)(weights, x, x_scales, None, d, routes.contiguous())
        return True

    def by_reference(self, rows: Any, expert: Any) -> torch.Tensor:
        scales = reference.block_scales(self.w_scales[expert], self.x.shape[-1])
        layer = PlainLayer(Format("fp8"), self.w[expert], scales)
        return reference.linear(
            Activation(self.x[rows], self.x_scales[rows], layer.format, self.d.dtype), layer
        )


def _checked(a: Pair, b: Pair, d: torch.Tensor, grouped: bool) -> _Product:
    (x, x_scales), (w, w_scales) = _checked_pair("a", a), _checked_pair("b", b)
    _borrow.checked_tokens("a[0]", x, _E4M3)
    device, tokens, k = _borrow.geometry(x)
    shape = checked_tensor("b[0]", w, _E4M3, None, device).shape
    if len(shape) != 2 + grouped or shape[-1] != k:
        raise ArgumentError(f"b[0] must have shape [{'G, ' * grouped}N, {k}]; got {list(shape)}")
    *experts, n, _ = shape
    _borrow.check_channels("b[0]", n)
    if grouped:
        checked_experts("G of b[0]", shape[0], n)
    blocks = (*experts, ceil_div(n, FP8_BLOCK))
    _scale_rows("a[1]", x_scales, k, device, tokens)
    scale_rows = FP8_BLOCK if _scale_rows("b[1]", w_scales, k, device, blocks, (*experts, n)) == blocks else 1
    checked_output("d", d, FLOATS, (*tokens, n), device)
    return _Product(x, x_scales, w, w_scales, d, scale_rows)


def _checked_pair(name: str, pair: Pair) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of values and scales; got {type(pair).__name__}")
    return pair


def _scale_rows(
    name: str, scales: torch.Tensor, k: int, device: torch.device, *choices: tuple[int, ...]
) -> tuple[int, ...]:
    """Checks block scales, and says which of `choices` their leading dimensions are."""
    packed = checked_tensor(name, scales, _SCALES, None, device).dtype == torch.int32
    shape, columns = tuple(scales.shape), ceil_div(k, 4 * FP8_BLOCK if packed else FP8_BLOCK)
    if shape[:-1] not in choices or shape[-1:] != (columns,):
        expected = " or ".join(str([*rows, columns]) for rows in choices)
        raise ArgumentError(f"{name} of {scales.dtype} must have shape {expected}; got {list(shape)}")
    return shape[:-1]
