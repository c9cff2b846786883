"""DeepGEMM's FP8 products: dense, and grouped by expert in its two layouts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kgen.activation import Activation
from kgen.common.checks import FLOATS, checked_output, checked_tensor
from kgen.common.sizes import MAX_M, ceil_div, checked_experts, checked_size
from kgen.compat import _borrow
from kgen.compat._fp8_options import (
    Recipe,
    check_flag,
    check_gemm_options,
    check_only,
    under_either_name,
    weight_scale_rows,
)
from kgen.compat._fp8_sm_limit import limited_gpu
from kgen.compat._scale_layouts import checked_scale_rows
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format
from kgen.formats.activations.e4m3 import FP8_BLOCK, block_scales
from kgen.formats.weights.borrowed import laid_out
from kgen.kernels.problem import INDEXED_TOKENS
from kgen.quant import reference
from kgen.quant.plain import PlainWeight
from kgen.runtime import arguments

Pair = tuple[torch.Tensor, torch.Tensor]

_E4M3, _INT32 = (torch.float8_e4m3fn,), (torch.int32,)


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: None = None,
) -> None:
    """Writes `alpha * a @ b.T + c` to `d`. `a` [M, K] and `b` [N, K] are pairs of e4m3 values and scales.

    Scales are float32 for each 128 of K, or packed UE8M0, in any strides. Those of `a` have M rows. Those
    of `b` have ceil(N / 128) rows, or N. A recipe must agree with their shapes. `c` may be `d`.
    """
    check_gemm_options(compiled_dims, disable_ue8m0_cast, epilogue)
    product = _checked(a, b, d, weight_scale_rows(recipe, recipe_a, recipe_b), grouped=False)
    if c is None and alpha is None:
        product.write_dense()
        return
    factor = 1.0 if alpha is None else _borrow.checked_float32("alpha", alpha)
    if c is not None:
        c = checked_tensor("c", c, FLOATS, d.shape, d.device)
    sums = d.new_empty(d.shape, dtype=torch.float32)  # so that d is rounded only once
    product._replace(d=sums).write_dense()
    d.copy_(sums.mul_(factor) if c is None else torch.add(c.detach(), sums, alpha=factor, out=sums))


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    m_indices: torch.Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
    *,
    grouped_layout: torch.Tensor | None = None,
) -> None:
    """Row i of `a` [M, K] meets expert `m_indices[i]` of `b` [G, N, K]. `grouped_layout` is its newer name.

    Each run of 128 rows takes the expert of its first. Padding rows have index -1. With `use_psum_layout`
    the layout is [G]: the row at which each expert ends, the next starting at a multiple of 128.

    Padding rows are multiplied like any others, so zeros give zeros whatever `ensure_zero_padding` says.
    """
    check_gemm_options(compiled_dims, disable_ue8m0_cast, epilogue)
    check_flag("use_psum_layout", use_psum_layout)
    check_flag("ensure_zero_padding", ensure_zero_padding)
    if expected_m_for_psum_layout is not None:
        checked_size("expected_m_for_psum_layout", expected_m_for_psum_layout, 0, MAX_M)
    product = _checked(a, b, d, weight_scale_rows(recipe, recipe_a, recipe_b), grouped=True)
    if d.dim() != 2:
        raise ArgumentError(f"a[0] must have shape [M, K]; got {list(a[0].shape)}")
    m = d.shape[0]
    name, layout = under_either_name("grouped_layout", grouped_layout, "m_indices", m_indices)
    layout = checked_tensor(name, layout, _INT32, (len(b[0]) if use_psum_layout else m,), d.device)
    indices = _experts_of_rows(layout, m) if use_psum_layout else layout
    if not product.launched("indices", indices, m):
        for run, expert in enumerate(indices[::INDEXED_TOKENS].clamp(0, len(b[0]) - 1).tolist()):
            rows = slice(run * INDEXED_TOKENS, (run + 1) * INDEXED_TOKENS)
            d[rows] = product.by_reference(rows, expert)


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    recipe_a: Recipe | None = None,
    recipe_b: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: None = None,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: None = None,
) -> None:
    """The first `masked_m[g]` rows of `a` [G, M, K] meet expert g of `b` [G, N, K]. No others are written.

    `expected_m`, a typical count, only chooses the kernel. The last three are SGLang's, and are refused.
    """
    check_gemm_options(compiled_dims, disable_ue8m0_cast, epilogue)
    if enable_overlap is not False or signal is not None or max_block_n != 256:
        reason = "the GEMM does not signal its finished tiles"
        check_only("enable_overlap", enable_overlap, False, reason)
        check_only("signal", signal, None, reason)
        check_only("max_block_n", max_block_n, 256, reason)
    product = _checked(a, b, d, weight_scale_rows(recipe, recipe_a, recipe_b), grouped=True)
    experts = product.w.shape[0]
    if d.dim() != 3 or d.shape[0] != experts:
        raise ArgumentError(f"a[0] must have shape [{experts}, M, K]; got {list(a[0].shape)}")
    masked_m = checked_tensor("masked_m", masked_m, _INT32, (experts,), d.device)
    typical = max(1, min(checked_size("expected_m", expected_m, 0, MAX_M), d.shape[1]))
    if not product.launched("counts", masked_m, experts * typical):
        for expert, count in enumerate(masked_m.clamp_min(0).tolist()):
            d[expert, :count] = product.by_reference((expert, slice(count)), expert)


def _experts_of_rows(ends: torch.Tensor, m: int) -> torch.Tensor:
    """For each row, the first expert that ends after it. Nothing is read on the host."""
    rows = torch.arange(m, dtype=torch.int32, device=ends.device)
    return torch.searchsorted(ends.contiguous(), rows, right=True, out_int32=True)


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
        gpu = limited_gpu(x.device)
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
            plan.run_for(x.shape, x.dtype, m)(weights, x, x_scales, None, d, routes.contiguous())
        return True

    def write_dense(self) -> None:
        if not self.launched():
            self.d.copy_(self.by_reference(..., ...))

    def by_reference(self, rows: Any, expert: Any) -> torch.Tensor:
        scales = block_scales(self.w_scales[expert], self.x.shape[-1])
        layer = PlainWeight(laid_out(Format("fp8"), scale_rows=self.scale_rows), self.w[expert], scales)
        return reference.linear(
            Activation(self.x[rows], self.x_scales[rows], layer.format, self.d.dtype), layer
        )


def _checked(a: Pair, b: Pair, d: torch.Tensor, scale_rows: int | None, grouped: bool) -> _Product:
    (x, x_scales), (w, w_scales) = _checked_pair("a", a), _checked_pair("b", b)
    x = _borrow.checked_tokens("a[0]", x, _E4M3)
    device, tokens, k = _borrow.geometry(x)
    w = checked_tensor("b[0]", w, _E4M3, None, device)
    shape = w.shape
    if len(shape) != 2 + grouped or shape[-1] != k:
        raise ArgumentError(f"b[0] must have shape [{'G, ' * grouped}N, {k}]; got {list(shape)}")
    *experts, n, _ = shape
    _borrow.check_channels("b[0]", n)
    if grouped:
        checked_experts("G of b[0]", shape[0], n)
    blocks = (*experts, ceil_div(n, FP8_BLOCK))
    x_scales = checked_scale_rows("a[1]", x_scales, k, device, tokens)
    if scale_rows is None:
        w_scales = checked_scale_rows("b[1]", w_scales, k, device, blocks, (*experts, n))
        scale_rows = FP8_BLOCK if w_scales.shape[:-1] == blocks else 1
    else:
        rows = *experts, ceil_div(n, scale_rows)
        w_scales = checked_scale_rows("for this recipe, b[1]", w_scales, k, device, rows)
    checked_output("d", d, FLOATS, (*tokens, n), device)
    return _Product(x, x_scales, w, w_scales, d, scale_rows)


def _checked_pair(name: str, pair: Pair) -> Pair:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of values and scales; got {type(pair).__name__}")
    return pair
