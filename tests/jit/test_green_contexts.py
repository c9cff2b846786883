"""A green context has some of a card's SMs, and a default stream of its own."""

import pytest
import torch

import kgen
from tests.layers import normal, random_weight
from tests.mock_driver import mocked

M, N, K = 2048, 2048, 256  # more tiles than a card has SMs


@pytest.mark.parametrize("through", ["context", "stream"])
@pytest.mark.parametrize("held", [False, True])
def test_launches_stay_in_the_callers_context_and_fit_its_sms(through, held):
    x, w = normal(M, K), random_weight("w8a8", N, K, "cpu")
    with mocked() as mock:
        mock.green_sms[500], mock.green_streams[7] = 16, 500
        mock.thread.contexts.append(100)
        call = kgen.get_kernel("w8a8", M, N, K, device="cpu") if held else kgen.linear
        for green in (False, True, False, True):
            mock.thread.contexts[0] = 500 if green and through == "context" else 100
            mock.thread.stream = 7 if green and through == "stream" else 0
            call(x, w)
            quantizer, gemm = mock.launches[-2:]
            assert quantizer.context == gemm.context == (500 if green else 100)
            assert gemm.grid[0] in (16, 32) if green else gemm.grid[0] > 64


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["context", "stream"])
@pytest.mark.parametrize(("scheme", "m"), [("w4a16", 1), ("w4a16", 64), ("w8a8", M), ("w4a4", 16)])
def test_a_call_in_a_green_context_waits_for_its_input(scheme, m, through):
    from torch.cuda.green_contexts import GreenContext

    from kgen.runtime.devices import required_gpu

    values, w = normal(m, 4096, device="cuda"), random_weight(scheme, N, 4096, "cuda")
    expected, x = kgen.linear(values, w), torch.zeros_like(values)
    torch.cuda.synchronize()

    def late_input():
        for _ in range(2):  # the second call is warm, and so is launched long before its input is written
            x.zero_()
            torch.cuda._sleep(100_000_000)
            x.copy_(values)
            y = kgen.linear(x, w)
        return y.cpu(), required_gpu("cuda").sm_count

    green = GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    if through == "stream":
        with torch.cuda.stream(green.Stream()):
            y, sms = late_input()
    else:
        green.set_context()
        try:
            y, sms = late_input()
        finally:
            green.pop_context()
    torch.testing.assert_close(y, expected.cpu(), rtol=0.02, atol=0.02 * expected.abs().max().item())
    assert sms == 16 < required_gpu("cuda").sm_count
