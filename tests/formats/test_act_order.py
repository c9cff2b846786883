"""Weights whose groups are scattered or uneven: act-order, and shards cut anywhere along K."""

import copy
from itertools import pairwise

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kgen
from kgen import Format, Weight
from kgen.formats.activations.rotated import seeded_rotation
from tests.layers import integers, normal, random_layer, relative_error, same_layer


def scattered(format, n, k, seed=0, order_seed=0):
    """A weight in act-order, or in order if `order_seed` is None, and the matrix that it stands for."""
    layer = random_layer(format, n, k, seed)
    g_idx = (
        torch.arange(k) if order_seed is None else seeded_rotation(k, order_seed)[0]
    ) // format.group_size
    matrix = (layer.codes.double() - layer.tensors["zeros"][:, g_idx]) * layer.scales[:, g_idx]
    return Weight.from_codes(
        format, layer.codes, layer.scales, layer.tensors["zeros"], g_idx=g_idx
    ), matrix.float()


def assert_shards_sum(w, matrix, cuts, device):
    x = normal(3, matrix.shape[1], dtype=torch.float16)
    w, total = w.to(device), 0
    for start, stop in pairwise(cuts):
        total += kgen.linear(x.to(device)[:, start:stop], w.shard(1, start, stop), out_dtype=torch.float32)
    assert relative_error(total, x.float() @ matrix.T) < 1e-3  # wgmma kernels round weights to fp16


@pytest.mark.parametrize(("k", "cuts"), [(384, [0, 192, 384]), (384, [0, 37, 384]), (7392, [0, 3696, 7392])])
def test_shards_cut_inside_a_group_sum_to_the_whole(device, k, cuts):
    assert_shards_sum(*scattered(Format("w4a16"), 24, k, order_seed=None), cuts, device)


def test_act_order_shards_with_uneven_groups_sum_to_the_whole(device):
    assert_shards_sum(*scattered(Format("w4a16", group_size=32), 24, 512), range(0, 513, 128), device)


@pytest.mark.parametrize("m", [0, 1, 130])
def test_act_order_takes_any_batch_and_keeps_a_nan_in_its_token(device, m):
    w, matrix = scattered(Format("w4a16"), 24, 384)
    x = normal(384, 2, m, dtype=torch.float16).permute(1, 2, 0)
    x[1, :, 0] = torch.nan
    y = kgen.linear(x.to(device), w.to(device))
    assert y.shape == (2, m, 24) and y[1].isnan().all()
    assert m == 0 or relative_error(y[0], x[0].float() @ matrix.T) < 1e-3


def test_a_kernel_gathers_too_but_refuses_a_padded_weight(device):
    (w, _), x = scattered(Format("w4a16", group_size=32), 24, 384), normal(3, 384, device=device)
    w, kernel = w.to(device), kgen.get_kernel(w.format, 3, 24, 384, device=device)
    assert torch.equal(kernel(x, w), kgen.linear(x, w))
    padded = scattered(w.format, 24, 512)[0].to(device).shard(1, 0, 384)
    with pytest.raises(kgen.KgenError, match="padded to K = .*use kgen.linear"):
        kernel(x, padded)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    st.sampled_from([2, 3, 4, 8]),
    st.sampled_from([32, 64, 128]),
    st.sampled_from([None, 1]),
    st.lists(st.integers(0, 300), min_size=4, max_size=4, unique=True).map(sorted),
)
def test_shards_of_shards_are_exact_and_can_be_saved(bits, size, order_seed, cuts):
    w, matrix = scattered(Format(f"w{bits}a16", group_size=size), 5, 300, order_seed=order_seed)
    first, start, stop, last = cuts
    shard = w.shard(1, first, last).shard(0, 1, 4).shard(1, start - first, stop - first)
    assert torch.equal(shard.dequantize(), matrix[1:4, start:stop])
    loaded = Weight.from_state_dict(safetensors.torch.load(safetensors.torch.save(shard.state_dict())))
    assert same_layer(loaded._plain(), shard._plain())
    assert all(torch.equal(tensor, loaded.tensors[name]) for name, tensor in shard.tensors.items())


def test_only_what_needs_a_gather_gets_one():
    w, _ = scattered(Format("w4a16"), 4, 512, order_seed=None)
    shards = [w, w.shard(1, 128, 300), w.shard(1, 192, 512), w.shard(1, 5, 100), w.shard(1, 5, 512)]
    found = [(shard.format.group_size, "g_idx" in shard.state_dict()) for shard in shards]
    assert found == [(128, False), (128, False), (64, False), (128, False), (128, True)]


def test_groups_may_be_of_any_size_or_empty():
    codes, scales = integers(0, 16, 3, 200), normal(3, 9).float()
    g_idx = torch.tensor([7, 2, 7, 7, 0] * 40)
    w = Weight.from_codes("w4a16", codes, scales, g_idx=g_idx, group_size=32, symmetric=True)
    assert torch.equal(w.dequantize(), (codes - 8.0) * scales[:, g_idx])


def test_cat_needs_one_order():
    format = Format("w4a16")
    (a, top), (b, bottom) = scattered(format, 4, 256), scattered(format, 3, 256, seed=1)
    assert torch.equal(Weight.cat([a, b]).dequantize(), torch.cat([top, bottom]))
    for order_seed in (None, 1):
        other = scattered(format, 3, 256, order_seed=order_seed)[0]
        for parts in ([a, other], [other, a]):
            with pytest.raises(kgen.KgenError, match=r"weights\[1\] must have the same act-order"):
                Weight.cat(parts)


def test_copy_brings_the_new_order_to_a_weight_that_has_run(device):
    w, other = (scattered(Format("w4a16"), 24, 384, seed, seed)[0].to(device) for seed in (0, 1))
    x, twin = normal(1, 384, dtype=torch.float16, device=device), copy.deepcopy(w)
    before = kgen.linear(x, w)
    assert torch.equal(kgen.linear(x, w.copy_(other)), kgen.linear(x, other))
    assert torch.equal(kgen.linear(x, twin), before)
    with pytest.raises(kgen.KgenError, match="other must have a g_idx"):
        w.copy_(scattered(w.format, 24, 384, order_seed=None)[0])


@pytest.mark.gpu
def test_a_captured_graph_follows_a_new_order():
    w, other = (scattered(Format("w4a16"), 24, 384, seed, seed)[0].to("cuda") for seed in (0, 1))
    x, graph = normal(1, 384, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    expected = kgen.linear(x, other)
    with torch.cuda.graph(graph):
        y = kgen.linear(x, w)
    w.copy_(other)
    graph.replay()
    assert torch.equal(y, expected)


def test_copy_refuses_other_padding():
    codes, scales = integers(0, 16, 1, 64), torch.ones(1, 4)
    two, four = (
        Weight.from_codes("w4a16", codes, scales, g_idx=torch.arange(64) % count, symmetric=True)
        for count in (2, 4)
    )
    with pytest.raises(kgen.KgenError, match="must pad to 160 columns"):
        two.copy_(four)


@pytest.mark.parametrize(
    ("scheme", "g_idx", "cause"),
    [
        ("w4a16", torch.full((2048,), 2048), "g_idx must be from 0 to 2047"),
        ("w4a16", torch.full((2048,), -1), "g_idx must be from 0 to 2047"),
        ("w4a16", torch.zeros(2048), "g_idx must be torch.uint8"),
        ("w4a16", torch.zeros(5, dtype=torch.int32), r"g_idx must have shape \[2048\]"),
        ("w4a16", torch.arange(2048), "at most 131071 with each group padded"),
        ("w4a8", torch.arange(2048), "g_idx must be None: .*w4a8.* has none"),
    ],
)
def test_a_wrong_index_is_refused_at_pack_time(scheme, g_idx, cause):
    zeros = torch.zeros(1, 2048, dtype=torch.int8)
    with pytest.raises(kgen.KgenError, match=cause):
        Weight.from_codes(scheme, zeros, torch.ones(1, 2048), zeros, g_idx=g_idx)
