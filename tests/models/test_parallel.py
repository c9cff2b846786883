"""Column- and row-parallel layers, on two gloo ranks that talk over loopback."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import kgen
from kgen.parallel import ColumnParallelLinear, RowParallelLinear
from tests.layers import integers, normal, relative_error

K, INNER = 256, 333  # the ranks' shares are unequal, and the cut is inside a group


def act_order_weight(n, k):
    g_idx = torch.randperm(k, generator=torch.Generator().manual_seed(0)) // 64
    groups = -(-k // 64)
    scales, zeros = normal(n, groups).abs() / 64, integers(0, 16, n, groups, seed=1)
    return kgen.Weight.from_codes("w4a16", integers(0, 16, n, k), scales, zeros, g_idx=g_idx, group_size=64)


def weights():
    """Each pair, what its cuts are multiples of, and how far two ranks may be from one."""
    up, down = normal(INNER, K) / 16, normal(K, INNER, seed=1) / 16
    return {
        "groups": (kgen.quantize(up, "w4a16"), kgen.quantize(down, "w4a16"), 1, 1e-3),
        "act-order": (act_order_weight(INNER, K), act_order_weight(K, INNER), 1, 1e-3),
        "blocks": (kgen.quantize(up, "fp8"), kgen.quantize(down, "fp8"), 128, 1e-3),
        "token scales": (kgen.quantize(up, "w8a8"), kgen.quantize(down, "w8a8"), 1, 2e-2),
    }


def inputs():
    return normal(2, 3, K, seed=2), normal(INNER, seed=3), normal(K, seed=4)


def error_of(action):
    try:
        action()
    except kgen.KgenError as error:
        return str(error)


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    x, up_bias, down_bias = inputs()
    results = {}
    for name, (up, down, multiple, _) in weights().items():
        column = ColumnParallelLinear(up, up_bias, multiple_of=multiple)
        row = RowParallelLinear(down, down_bias, multiple_of=multiple)
        gathering = ColumnParallelLinear(up, up_bias, multiple_of=multiple, gather_output=True)
        results[name] = gathering(x), row(column(x))
    results["bounds"] = [(column.start, column.stop), (row.start, row.stop)]
    results["compiled"] = torch.compile(
        lambda x: (gathering(x), row(column(x))), fullgraph=True, backend="aot_eager"
    )(x)
    rotated = kgen.quantize(normal(1, K), "w4a4")
    results["errors"] = [
        error_of(lambda: RowParallelLinear(rotated)),
        error_of(lambda: ColumnParallelLinear(rotated)),
        error_of(lambda: gathering(x.requires_grad_()).sum().backward()),
        error_of(lambda: row(column(x)).sum().backward()),
    ]
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_give_what_one_gives(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    x, up_bias, down_bias = inputs()
    for rank, bounds in enumerate([(0, 166), (166, 333)]):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert results["bounds"] == [bounds, bounds]
        for name, (up, down, _, tolerance) in weights().items():
            inner = kgen.linear(x, up, up_bias)
            assert torch.equal(results[name][0], inner), name
            assert relative_error(results[name][1], kgen.linear(inner, down, down_bias)) < tolerance, name
        assert all(map(torch.equal, results["compiled"], results["token scales"]))
        causes = "rotation", "a share for each of 2 ranks", "no gradient", "no gradient"
        assert all(cause in error for cause, error in zip(causes, results["errors"], strict=True))


def test_a_process_group_is_needed():
    with pytest.raises(kgen.KgenError, match="init_process_group"):
        ColumnParallelLinear(kgen.quantize(normal(8, K), "w8a8"))


@pytest.mark.parametrize("name", ["groups", "act-order", "blocks"])
def test_shards_along_k_sum_to_the_whole_on_the_kernels(device, name):
    _, down, multiple, _ = weights()[name]
    down, x, cut = down.to(device), normal(3, INNER, device=device), 166 // multiple * multiple
    total = sum(
        kgen.linear(x[:, start:stop], down.shard(1, start, stop), out_dtype=torch.float32)
        for start, stop in ((0, cut), (cut, INNER))
    )
    assert relative_error(total, kgen.linear(x, down, out_dtype=torch.float32)) < 0.005
