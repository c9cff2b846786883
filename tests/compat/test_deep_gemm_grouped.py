import pytest
import torch

import kgen
from kgen.compat import deep_gemm as dg
from tests.layers import normal, relative_error

G, N, K = 3, 136, 384


def cast(make, floats):
    """Values and scales, with the floats' leading dimension."""
    values, scales = zip(*(make(each, False) for each in floats))
    return torch.stack(values), torch.stack(scales)


def experts(device):
    floats = normal(G, N, K, device=device, seed=1) * torch.tensor([1, 4, 16], device=device)[:, None, None]
    return cast(dg.per_block_cast_to_fp8, floats), floats.float()


def test_contiguous_runs_in_any_order(anywhere):
    (b, floats), x = experts(anywhere), normal(3 * 128 + 50, K, device=anywhere)
    indices = torch.tensor([2] * 100 + [-1] * 28 + [0] * 128 + [2] * 128 + [1] * 50, device=anywhere).int()
    (q, sf), d = dg.per_token_cast_to_fp8(x, False), x.new_empty(len(x), N)
    dg.m_grouped_fp8_gemm_nt_contiguous((q, dg.get_mn_major_tma_aligned_tensor(sf)), b, d, indices)
    for expert in range(G):
        assert relative_error(d[indices == expert], x[indices == expert].float() @ floats[expert].T) < 0.045


def test_a_run_takes_the_expert_of_its_first_row_whatever_the_tile(anywhere):
    (b, floats), x = experts(anywhere), normal(128, K, device=anywhere)
    indices = torch.where(torch.arange(128, device=anywhere) % 16 == 0, -1, 1).int()
    indices[0], d = 1, x.new_empty(128, N)
    dg.m_grouped_fp8_gemm_nt_contiguous(dg.per_token_cast_to_fp8(x, False), b, d, indices)
    assert relative_error(d[indices == 1], x[indices == 1].float() @ floats[1].T) < 0.045


@pytest.mark.parametrize("expected_m", [1, 100])
def test_masked_writes_only_the_counted_rows(anywhere, expected_m):
    (b, floats), x = experts(anywhere), normal(G, 150, K, device=anywhere)
    (q, sf), d = cast(dg.per_token_cast_to_fp8, x), x.new_full((G, 150, N), 7)
    counts = torch.tensor([131, -4, 9999], device=anywhere).int()
    dg.m_grouped_fp8_gemm_nt_masked((q, dg.get_mn_major_tma_aligned_tensor(sf)), b, d, counts, expected_m)
    assert (d[0, 131:] == 7).all() and (d[1] == 7).all()
    for expert, count in (0, 131), (2, 150):
        assert relative_error(d[expert, :count], x[expert, :count].float() @ floats[expert].T) < 0.045


def test_what_is_wrong_is_named():
    (b, _), x = experts("cpu"), normal(G, 8, K)
    a, d, counts = cast(dg.per_token_cast_to_fp8, x), x.new_empty(G, 8, N), torch.zeros(G, dtype=torch.int32)
    first = a[0][0], a[1][0]
    for call, message in [
        (lambda: dg.m_grouped_fp8_gemm_nt_masked(a, b, d, counts[:2], 8), r"masked_m must have shape \[3\]"),
        (
            lambda: dg.m_grouped_fp8_gemm_nt_masked(first, b, d[0], counts, 8),
            r"a\[0\] must have shape \[3, M",
        ),
        (lambda: dg.m_grouped_fp8_gemm_nt_masked(a, (b[0], b[1][:2]), d, counts, 8), r"b\[1\] of"),
        (lambda: dg.m_grouped_fp8_gemm_nt_contiguous(a, b, d, counts), r"a\[0\] must have shape \[M, K\]"),
        (lambda: dg.m_grouped_fp8_gemm_nt_contiguous(first, b, d[0], counts), r"m_indices must have shape"),
        (lambda: dg.m_grouped_fp8_gemm_nt_contiguous(first, first, d[0], counts), r"shape \[G, N, 384\]"),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            call()
