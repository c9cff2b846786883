"""Memory grows in proportion to what is asked for."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import kgen
from tests.layers import normal


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return result, torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("scheme", "experts"), [("w4a16", 8), ("w4a4", 8), ("fp8", 8), ("nvfp4", 8), ("w2a8", 16), ("w3a16", 16)]
)
def test_quantizing_experts_holds_little_beside_the_result(scheme, experts):
    weight = normal(1, 8192, 512).expand(experts, -1, -1)
    w, peak = peak_bytes(lambda: kgen.quantize(weight, scheme))
    assert 1 <= peak / sum(tensor.nbytes for tensor in w.tensors.values()) < 1.5
    assert torch.equal(
        w.shard(0, experts - 1, experts).dequantize()[0], kgen.quantize(weight[0], scheme).dequantize()
    )
