"""Views, threads, streams and graphs: where kernel libraries tend to part ways with PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kgen
from tests.layers import assert_matches_reference, normal, random_weight

gpu = pytest.mark.gpu
FAMILIES = ["w4a4", "w2a8", "w8a8", "w4a16", "fp8"]
N, K = 40, 256

VIEWS = {
    "slice": lambda base, m, width: base[3 : 3 + m, 16 : 16 + width],
    "odd slice": lambda base, m, width: base.flatten()[: m * (width + 3)].view(m, -1)[:, :width],
    "transpose": lambda base, m, width: base[:width, :m].T,
    "offset by one": lambda base, m, width: base.flatten()[1 : 1 + m * width].view(m, width),
    "every other column": lambda base, m, width: base[:m, : 2 * width : 2],
}


@pytest.mark.parametrize("m", [8, 129])
@pytest.mark.parametrize("scheme", FAMILIES)
def test_any_view_serves_as_input(device, scheme, m):
    w, base = random_weight(scheme, N, K, device), normal(512, 512, device=device)
    bias = base[:N, 1]
    for x in base[0, :K].expand(m, K), *(view(base, m, K) for view in VIEWS.values()):
        assert torch.equal(kgen.linear(x, w, bias), kgen.linear(x.contiguous().clone(), w, bias.contiguous()))


@pytest.mark.parametrize("m", [8, 129])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_serves_as_out_and_its_neighbours_are_untouched(device, view, m):
    w, x = random_weight("w8a8", N, K, device), normal(m, K, device=device)
    base = normal(512, 512, device=device)
    expected = base.clone()
    view(expected, m, N).copy_(kgen.linear(x, w))
    kgen.linear(x, w, out=view(base, m, N))
    assert torch.equal(base, expected)


def test_an_out_whose_rows_overlap_is_refused(device):
    w, x = random_weight("w8a8", N, K, device), normal(8, K, device=device)
    with pytest.raises(kgen.KgenError, match="out"):
        kgen.linear(x, w, out=normal(N, device=device).expand(8, N))


@gpu
def test_mixed_devices_are_refused():
    w, x = random_weight("w8a8", N, K, "cuda"), normal(8, K, device="cuda")
    for arguments in (x.cpu(), w), (x, w.to("cpu")), (x, w, normal(N)):
        with pytest.raises(kgen.KgenError, match="cpu"):
            kgen.linear(*arguments)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_their_tensors_gpu():
    for device in "cuda:1", "cuda:0", "cuda:1":
        w, x = random_weight("w8a8", 256, 1024, device), normal(300, 1024, device=device)
        assert_matches_reference(kgen.linear(x, w), x, w)
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("m", [8, 129])
def test_a_launch_can_be_a_new_threads_first_cuda_call(device, m):
    w, x = random_weight("w4a16", N, K, device), normal(m, K, device=device)
    expected = kgen.linear(x, w)
    out = torch.zeros_like(expected)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kgen.linear, x, w, out=out).result()
    assert torch.equal(out, expected)


@gpu
@pytest.mark.parametrize("m", [8, 129])
@pytest.mark.parametrize("scheme", FAMILIES)
def test_a_replayed_graph_follows_its_input_and_its_weight(scheme, m):
    w, x, graph = random_weight(scheme, N, K, "cuda"), normal(m, K, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kgen.linear(x, w)
    x.copy_(normal(m, K, device="cuda", seed=1))
    w.copy_(kgen.quantize(normal(N, K, device="cuda", seed=2), scheme))
    graph.replay()
    assert_matches_reference(y, x, w)


@gpu
def test_two_streams_share_one_split_kernel():
    w, inputs = random_weight("w4a16", 128, 8960, "cuda"), normal(2, 1, 8960, device="cuda")
    expected = torch.stack([kgen.linear(x, w) for x in inputs])
    outputs, streams = expected.new_zeros(1000, 2, 1, 128), [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for pair in outputs:
        for stream, x, out in zip(streams, inputs, pair):
            with torch.cuda.stream(stream):
                kgen.linear(x, w, out=out)
    torch.cuda.synchronize()
    assert (outputs == expected).all()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Inductor has no PDL")
def test_inductors_own_dependent_launch_is_turned_off_round_kgens_kernels(device, caplog):
    from torch._inductor import config

    w, x, seen = random_weight("w4a16", N, K, device), normal(8, K, device=device), []
    options = {
        "triton.enable_pdl": True,
        "post_grad_custom_post_pass": lambda graph: seen.append(config.triton.enable_pdl),
    }
    assert torch.equal(torch.compile(lambda x: kgen.linear(x, w), options=options)(x), kgen.linear(x, w))
    assert seen == [False]
    assert "turning off triton.enable_pdl" in caplog.text
