"""A row's bits do not depend on its batch."""

import pickle
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import pytest
import torch

import kgen
from kgen import Format, Weight, prebuild
from kgen.formats.spelling import spell_format
from kgen.jit.program import ARCHITECTURES, HOPPER, TYPICAL_SMS
from kgen.kernels import manifest, space
from kgen.kernels.epilogues import epilogue_of, gated
from kgen.kernels.mainloops import parse_tiling
from kgen.kernels.problem import Problem
from kgen.runtime.arguments import TORCH_TYPES
from kgen.runtime.devices import required_gpu
from kgen.runtime.usage import prebuild_command
from kgen.select import dispatch, tables
from kgen.tuning.layers import uses_of
from tests.emulator import emulated
from tests.layers import (
    DEFAULTS,
    FORMATS,
    normal,
    random_layer,
    random_weight,
    relative_error,
    same_activation,
)

EXPERTS, TOP_K = 9, 2
W4A16, ROUNDED = Format("w4a16"), Format("w4a8", group_size=128)
FLOAT_SUMS = [each for each in FORMATS if Problem(each, 8, 512, HOPPER).accumulator == "float"]
EXACT_SUMS = [each for each in DEFAULTS if each not in FLOAT_SUMS]


def named(value):
    return spell_format(value) if isinstance(value, Format) else None


class Layer(NamedTuple):
    run: Callable  # from the indices of some tokens, and the mode, to their outputs
    tokens: int
    products: list  # the weights, each with any activation
    rows_per_token: int = 1


def tokens_for(count, k, device, dtype=torch.bfloat16):
    """Their sizes vary, so that the order of additions shows."""
    sizes = normal(count, k, device=device, seed=1).exp() / 16
    return normal(count, k, device=device, dtype=dtype) * sizes.to(dtype)


def stack_of(format, n, k, device):
    return Weight.stack([Weight._from_plain(random_layer(format, n, k, e)) for e in range(EXPERTS)]).to(
        device
    )


def dense(format, n, k, count, device, activation=None, dtype=torch.bfloat16, out_dtype=None):
    w, x, bias = (
        random_weight(format, n, k, device),
        tokens_for(count, k, device, dtype),
        normal(n, device=device),
    )

    def run(chosen, **mode):
        rows = x[chosen] if len(chosen) % 2 else x[chosen].T.contiguous().T
        if activation:
            return kgen.gated_linear(rows, w, bias, activation=activation, out_dtype=out_dtype, **mode)
        return kgen.linear(rows, w, bias, out_dtype=out_dtype, **mode)

    return Layer(run, count, [(w, activation)])


def grouped(format, n, k, count, device, out_dtype=None):
    w, x = stack_of(format, n, k, device), tokens_for(count, k, device)
    experts, bias = normal(count, EXPERTS, device=device).argmax(1), normal(EXPERTS, n, device=device)

    def run(chosen, **mode):
        own, order = experts[chosen].sort()
        offsets = torch.searchsorted(own, torch.arange(EXPERTS + 1, device=device), out_int32=True)
        y = kgen.grouped_linear(x, w, offsets, bias, rows=chosen[order].int(), out_dtype=out_dtype, **mode)
        return y[order.argsort()]

    return Layer(run, count, [(w, None)])


def mixture(format, n, k, count, device):
    stacks, x = (
        (stack_of(format, 2 * n, k, device), stack_of(format, k, n, device)),
        tokens_for(count, k, device),
    )
    weights, experts = normal(count, EXPERTS, device=device, dtype=torch.float32).softmax(1).topk(TOP_K)

    def run(chosen, **mode):
        return kgen.moe(x[chosen] / 64, *stacks, experts[chosen], weights[chosen], **mode)

    return Layer(run, count, list(zip(stacks, ("silu", None))), TOP_K)


def varying_counts(layer, counts, **mode):
    """The sizes of batch in which some token, wherever it lands, has other bits than among all the tokens."""
    device, dice = layer.products[0][0].device, random.Random(0)
    whole = layer.run(torch.arange(layer.tokens, device=device), **mode)
    assert whole.isfinite().all() and whole.count_nonzero() > whole.numel() / 2
    batches = [torch.tensor(dice.sample(range(layer.tokens), count), device=device) for count in counts]
    found = [(layer.run(chosen, **mode), whole[chosen]) for chosen in batches]
    return [
        len(y) for y, expected in found if not torch.equal(y.view(torch.uint8), expected.view(torch.uint8))
    ]


def boundaries(layer, arch, sms):
    """A few tokens, and the counts on both sides of each change of kernel."""
    counts = {1, 2, 3, 16, 17}
    for w, activation in layer.products:
        problem = Problem(w.format, w._n, w._k, arch, experts=w._experts, epilogue=epilogue_of(activation))
        table = dispatch.dispatch_table(replace(problem, batch_invariant=True), True)
        specs = [table.choose(count * layer.rows_per_token, sms) for count in range(1, layer.tokens + 1)]
        changes = [count for count, (a, b) in enumerate(pairwise(specs), 1) if a != b]
        counts.update(changes, [count + 1 for count in changes])
    return sorted(counts)


ON_GPU = {  # float32 output shows the least change of order, and 16-bit output is stored in other ways
    "dense": (partial(dense, out_dtype=torch.float32), 1001, 8453, 8192),
    "gated": (partial(dense, activation="silu", dtype=torch.float16), 12304, 2176, 8192),
    "grouped": (partial(grouped, out_dtype=torch.float32), 1100, 2200, 8192),
    "moe": (mixture, 1048, 2200, 8192 // TOP_K),
}
ON_GPU_CASES = [*product(DEFAULTS, ON_GPU), *((each, "dense") for each in FORMATS if each not in DEFAULTS)]
ON_GPU_CASES += [(ROUNDED, "moe"), (Format("mxfp4", activations="fp8"), "moe")]
ON_GPU_CASES += [(Format("w4afp8", fast_accum=True), "gated")]  # whose accumulators meet padding unpromoted


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "kind"), ON_GPU_CASES, ids=named)
def test_rows_alone_have_the_bits_that_they_have_in_any_batch(format, kind):
    gpu, (make, *sizes) = required_gpu("cuda"), ON_GPU[kind]
    layer = make(format, *sizes, "cuda")
    assert not varying_counts(
        layer, [1] * 8 + boundaries(layer, gpu.arch, gpu.sm_count), batch_invariant=True
    )


@pytest.mark.gpu
def test_a_graph_replays_the_same_bits():
    w, x = random_weight(W4A16, 1001, 4357, "cuda"), tokens_for(8192, 4357, "cuda")
    whole, graph = kgen.linear(x, w, batch_invariant=True), torch.cuda.CUDAGraph()
    kgen.linear(x[:3], w, batch_invariant=True)
    with torch.cuda.graph(graph):
        few = kgen.linear(x[:3], w, batch_invariant=True)
    graph.replay()
    assert torch.equal(few, whole[:3])


def varies_at_random(seed, arch, make, scheme, batch_invariant):
    dice = random.Random(seed)
    format = dice.choice([each for each in FLOAT_SUMS if scheme in (None, each.scheme)])
    options = {"activation": dice.choice([None, "silu", "gelu"])} if make is dense else {}
    n, k = 8 * dice.randrange(3, 12), dice.randrange(2100, 2600)
    with emulated(arch, seed=seed):
        layer = make(format, n, k, 140, "cpu", out_dtype=torch.float32, **options)
        return varying_counts(layer, (1, dice.randrange(2, 33)), batch_invariant=batch_invariant)


NEED_THE_MODE = [(0, HOPPER, dense, "w4a16"), (1, HOPPER, dense, "fp8")]
OTHERS = [(2, HOPPER, dense, None), (3, HOPPER, grouped, None), (4, "sm_89", dense, None)]


@pytest.mark.parametrize(("seed", "arch", "make", "scheme"), NEED_THE_MODE + OTHERS)
def test_random_layers_do_not_vary_with_their_batch(emulator, seed, arch, make, scheme):
    assert not varies_at_random(seed, arch, make, scheme, batch_invariant=True)


@pytest.mark.parametrize(("seed", "arch", "make", "scheme"), NEED_THE_MODE)
def test_without_the_mode_they_do(emulator, seed, arch, make, scheme):
    assert varies_at_random(seed, arch, make, scheme, batch_invariant=False)


@pytest.mark.parametrize(("scheme", "sorts"), [("w4a16", False), ("fp8", True)])
def test_moe_sorts_few_tokens_only_where_unsorted_ones_would_differ(emulator, scheme, sorts):
    with emulated() as gpu:
        layer = mixture(Format(scheme), 72, 1100, 24, "cpu")
        assert not varying_counts(layer, [1], batch_invariant=True)
    assert sum("sort" in program.name for program in gpu.launched) == 1 + sorts
    assert all("invariant" in program.name for program in gpu.launched if scheme in program.name)


# At a K of 2,200 these have four slices, the last of them short and ragged.
SHARINGS = [
    "mma tokens=1 row_tiles=1 warps_n=1 warps_k=4 depth=2 fused=0",
    "mma tokens=8 row_tiles=2 warps_n=1 warps_k=4 depth=1 fused=2",
    "mma tokens=32 row_tiles=1 warps_n=2 warps_k=4 depth=1 fused=0",
    "wgmma_rs warpgroups=1 row_tiles=1 columns=16 split=4 pair=1 blocks=1 resident=1 staging=0",
    "wgmma_rs warpgroups=1 row_tiles=1 columns=16 split=2 pair=1 blocks=1 resident=1 staging=0",
    "wgmma_rs warpgroups=2 row_tiles=1 columns=256 split=1 pair=1 blocks=1 resident=1 staging=4",
]
PROMOTING = [SHARINGS[0].replace("fused=0", "fused=1"), SHARINGS[2], SHARINGS[4]]
ROUNDING = [
    PROMOTING[0].replace("warps_k=4", "warps_k=8"),
    SHARINGS[3].replace("split=4", "split=3"),
    SHARINGS[5],
]


@pytest.mark.parametrize(
    ("format", "dtype", "out_dtype", "tilings"),
    [
        (W4A16, "bf16", "bf16", SHARINGS[2:]),
        (W4A16, "bf16", "f32", SHARINGS[:4]),
        pytest.param(W4A16, "f16", "f32", SHARINGS[:4], marks=pytest.mark.gpu),
        (Format("w4a8", group_size=64, scale_bits=32), "bf16", "f32", PROMOTING),
        (ROUNDED, "bf16", "bf16", ROUNDING),
    ],
    ids=named,
)
def test_each_way_of_sharing_out_k_gives_the_same_bits(device, format, dtype, out_dtype, tilings):
    """On a GPU, this is what shows that mma.sync rounds as wgmma does."""
    if (arch := required_gpu(device).arch) != HOPPER:
        pytest.skip("needs Hopper")
    w, types = random_weight(format, 136, 2200, device), {"dtype": dtype, "out_dtype": out_dtype}
    x = tokens_for(3000 if device == "cuda" else 9, 2200, device, TORCH_TYPES[dtype])
    problem = Problem(format, 136, 2200, arch, **types, batch_invariant=True)
    specs = [parse_tiling(problem, tiling) for tiling in tilings]
    get = partial(kgen.get_kernel, format, 1, 136, 2200, device=device, batch_invariant=True, **types)
    assert all(specs)
    first, *others = (get(spec=spec)(x, w) for spec in specs)
    assert [int((first != y).sum()) for y in others] == [0] * len(others)
    assert relative_error(first, kgen.linear(x, w).float()) < 0.02


def test_a_tuning_table_cannot_change_the_order(tmp_path, monkeypatch):
    problem, other_order = Problem(W4A16, 136, 2200, HOPPER), SHARINGS[0].replace("warps_k=4", "warps_k=8")
    keys = (tables.key_of(replace(problem, batch_invariant=mode), False) for mode in (False, True))
    tables.write(tmp_path / "table.json", {key: {1: other_order, 16: SHARINGS[4]} for key in keys}, "any")
    monkeypatch.setenv("KGEN_TABLES", str(tmp_path / "table.json"))
    get = partial(kgen.get_kernel, W4A16, n=136, k=2200, arch=HOPPER)
    assert get(m=1).spec.tiling == other_order != get(m=1, batch_invariant=True).spec.tiling
    assert get(m=16, batch_invariant=True).spec.tiling == SHARINGS[4]


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a4"])
def test_norms_and_quantizers_need_no_mode(device, scheme):
    w, x, gain = (
        random_weight(scheme, 8, 640, device),
        tokens_for(40, 640, device),
        normal(640, device=device),
    )
    whole = kgen.rms_norm(x, gain, 1e-5, quantize_for=w)
    alone = kgen.quantize_activation(kgen.rms_norm(x[-1:], gain, 1e-5), w)
    last = kgen.Activation._made(whole.values[-1:], whole.scales[-1:], w.format, x.dtype, w._input_key)
    assert same_activation(alone, last)


@pytest.mark.parametrize("format", EXACT_SUMS, ids=lambda each: each.scheme)
def test_exact_sums_keep_their_kernels(format):
    for arch, experts in product(ARCHITECTURES, (0, 8)):
        problem = Problem(format, 4096, 4096, arch, experts=experts)
        assert replace(problem, batch_invariant=True) == problem


@pytest.mark.parametrize("arch", [HOPPER, "sm_89"])
def test_every_batch_has_kernels_and_all_share_one_order(arch):
    dice = random.Random(0)
    for format in FLOAT_SUMS:
        n, k = 2 * dice.choice((3, 500, 4096)), dice.choice((40, 1100, 14336, 131071))
        problem = Problem(format, n, k, arch, experts=dice.choice((0, 0, 256)), batch_invariant=True)
        variants = dispatch.routed_each_way(
            replace(problem, epilogue=epilogue_of(dice.choice((None, "silu"))))
        )
        found = [space.candidates(each, m) for each in variants for m in space.m_buckets(each)[::3]]
        assert all(found) and len({spec.order for specs in found for spec in specs}) == 1, problem


def test_a_spec_of_another_order_is_refused():
    problem = Problem(W4A16, 64, 2048, HOPPER, batch_invariant=True)
    spec = next(each for each in space.candidates(problem, 1) if each.mainloop == "mma")
    with pytest.raises(kgen.KgenError, match="does not add in the order"):
        kgen.get_kernel(W4A16, 1, 64, 2048, arch=HOPPER, spec=replace(spec, warps_k=2), batch_invariant=True)


def test_a_bad_mode_is_refused_before_any_launch(emulator, monkeypatch):
    with emulated() as gpu:
        w, x = random_weight(W4A16, 16, 128, "cpu"), normal(1, 128)
        with pytest.raises(TypeError, match="batch_invariant must be True, False or None; got 1"):
            kgen.linear(x, w, batch_invariant=1)
        monkeypatch.setenv("KGEN_BATCH_INVARIANT", "2")
        with pytest.raises(ValueError, match="KGEN_BATCH_INVARIANT must be 0 or 1"):
            kgen.linear(x, w)
    assert not gpu.launched


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize(("default", "asked"), [("1", None), ("1", False), ("0", True), ("0", None)])
def test_every_call_takes_its_argument_or_else_the_environment(emulator, monkeypatch, default, asked, traced):
    monkeypatch.setenv("KGEN_BATCH_INVARIANT", default)
    with emulated() as gpu:
        w, x, mode = random_weight(W4A16, 16, 8, "cpu"), normal(1, 8), {"batch_invariant": asked}
        gate_up, down = stack_of(W4A16, 16, 8, "cpu"), stack_of(W4A16, 8, 8, "cpu")
        offsets, choice = torch.arange(EXPERTS + 1, dtype=torch.int32).clamp(max=1), torch.zeros(1, 1)
        kernel = kgen.get_kernel(W4A16, 1, 16, 8, device="cpu", **mode)

        def calls(x):
            products = kgen.linear(x, w, **mode), kgen.gated_linear(x, w, **mode), kernel(x, w)
            mixed = kgen.moe(x, gate_up, down, choice.long(), choice, **mode)
            return *products, kgen.grouped_linear(x, down, offsets, **mode), mixed

        torch.compiler.reset()
        (torch.compile(calls, backend="aot_eager", fullgraph=True) if traced else calls)(x)
    modes = ["invariant" in program.name for program in gpu.launched if "w4a16" in program.name]
    assert modes == [default == "1" if asked is None else asked] * 6


def test_manifests_and_pickles_keep_the_mode(tmp_path, monkeypatch):
    plain = Problem(W4A16, 16, 8, HOPPER, epilogue=gated("silu"))
    problems = [plain, replace(plain, batch_invariant=True)]
    kernel = kgen.get_kernel(W4A16, 1, 16, 8, arch=HOPPER, batch_invariant=True)
    (tmp_path / "needs").write_text("\n".join(map(manifest.line_of, problems)))
    for default in "01":
        monkeypatch.setenv("KGEN_BATCH_INVARIANT", default)
        assert manifest.read(tmp_path / "needs") == problems
        assert pickle.loads(pickle.dumps(kernel)).source == kernel.source


def test_prebuild_and_warmup_follow_the_environment(emulator, monkeypatch, capsys):
    monkeypatch.setenv("KGEN_BATCH_INVARIANT", "1")
    with emulated(sm_count=TYPICAL_SMS[HOPPER]) as gpu:
        layer = kgen.Linear(random_weight(W4A16, 16, 8, "cpu"))
        layer(normal(1, 8))
        (use,) = uses_of(layer)
    assert use.problem.batch_invariant and '"batch_invariant": true' in prebuild_command(use.problem)
    assert prebuild.main(f"--scheme w4a16 --shape 16x8 --arch {HOPPER} --max-m 1 --dry-run".split()) == 0
    (launched,) = gpu.launched
    assert "invariant" in launched.name and launched.name in capsys.readouterr().out
