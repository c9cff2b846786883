"""Shapes that have broken other quantized GEMM libraries."""

import pytest
import torch

import kgen
from tests.layers import assert_matches_reference, normal, random_weight, relative_error

gpu = pytest.mark.gpu
FAMILIES = ["w4a4", "w2a8", "w8a8", "w4a16", "fp8"]


@pytest.mark.parametrize("k", [384, pytest.param(2 * 7392, marks=gpu)])
def test_shards_that_split_a_group_sum_to_the_whole(device, k):
    w, x = random_weight("w4a16", 24, k, device), normal(3, k, device=device)
    halves = [(0, k // 2), (k // 2, k)]
    parts = [kgen.linear(x[:, a:b], w.shard(1, a, b), out_dtype=torch.float32) for a, b in halves]
    assert relative_error(sum(parts), x.double() @ w.dequantize().double().T) < 0.006


@pytest.mark.parametrize(("n", "k"), [(8, 128), *(pytest.param(n, 4096, marks=gpu) for n in (8, 24, 32, 96))])
def test_a_layer_narrower_than_a_tile_runs_at_every_m(device, n, k):
    w = random_weight("w4a16", n, k, device)
    for m in 1, 255, 256:
        x = normal(m, k, device=device)
        assert_matches_reference(kgen.linear(x, w), x, w)


@pytest.mark.parametrize(
    ("n", "k"),
    [(171, 129), *(pytest.param(*shape, marks=gpu) for shape in [(1710, 1280), (1280, 1710), (13653, 128)])],
)
def test_odd_widths_leave_the_bytes_round_the_output_alone(device, n, k):
    w, x, bias = random_weight("w8a8", n, k, device), normal(3, k, device=device), normal(n, device=device)
    guarded = torch.full((64 + 3 * n + 64,), 7.0, dtype=torch.bfloat16, device=device)
    kgen.linear(x, w, bias, out=guarded[64:-64].view(3, n))
    assert_matches_reference(guarded[64:-64].view(3, n), x, w, bias)
    assert (guarded[:64] == 7).all() and (guarded[-64:] == 7).all()


@pytest.mark.parametrize(("n", "k"), [(576, 256), (256, 576)])
def test_partial_scale_blocks(device, n, k):
    w, x = random_weight("fp8", n, k, device), normal(5, k, device=device)
    assert_matches_reference(kgen.linear(x, w), x, w)
    with pytest.raises(kgen.KgenError, match="start must be a multiple of 128"):
        w.shard(0, 80, 160)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_no_token_count_needs_padding(device, scheme):
    w = random_weight(scheme, 40, 256, device)
    for m in 1, 2, 3, 5, 16, 17, 63, 65, 129:
        x = normal(m, 256, device=device)
        assert_matches_reference(kgen.linear(x, w), x, w)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_no_tokens_need_no_kernel(device, scheme, monkeypatch, tmp_path):
    monkeypatch.setenv("KGEN_NO_COMPILE", "1")
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path))
    w = random_weight(scheme, 11, 88, device)
    for tokens in (0,), (2, 0):
        y = kgen.linear(torch.empty(*tokens, 88, dtype=torch.float16, device=device), w)
        assert (y.shape, y.dtype, y.device) == ((*tokens, 11), torch.float16, w.device)


@gpu
def test_no_tokens_during_capture():
    w, x, graph = random_weight("w8a8", 11, 88, "cuda"), normal(1, 88, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, doubled = kgen.linear(x[:0], w), 2 * x
    graph.replay()
    assert y.shape == (0, 11) and torch.equal(doubled, 2 * x)


@gpu
@pytest.mark.parametrize(("m", "n", "k"), [(32769, 65536, 128), (524416, 16, 4096)])
def test_tensors_past_two_to_the_31_elements(m, n, k):
    w, x = random_weight("w8a8", n, k, "cuda"), normal(m, k, device="cuda")
    y = kgen.linear(x, w)
    for rows in slice(0, 130), slice(-130, None):
        assert_matches_reference(y[rows], x[rows], w)


@gpu
@pytest.mark.parametrize("scheme", FAMILIES)
def test_more_tokens_than_a_grid_has_rows(scheme):
    w = random_weight(scheme, 128, 128, "cuda")
    for m in 65536, 262141:
        x = normal(m, 128, device="cuda")
        assert_matches_reference(kgen.linear(x, w)[-300:], x[-300:], w)


@gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 2560, 6912), (7, 2560, 6912), (512, 3200, 8640)])
def test_ternary_sums_are_exact_in_decode_and_prefill(m, n, k):
    codes = (normal(n, k, device="cuda").round().clamp(-1, 1)).to(torch.int8)
    values = (40 * normal(m, k, device="cuda", seed=1)).clamp(-128, 127).to(torch.int8)
    w = kgen.Weight.from_codes("w2a8", codes, torch.ones(n, device="cuda"))
    y = kgen.linear(kgen.Activation(values, torch.ones(m, device="cuda"), "w2a8", torch.float32), w)
    assert torch.equal(y.double(), values.double() @ codes.double().T)
