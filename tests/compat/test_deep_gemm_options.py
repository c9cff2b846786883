"""The keywords and names through which vLLM and SGLang call DeepGEMM."""

import pytest
import torch

import kgen
from kgen.compat import deep_gemm as dg
from tests.emulator import emulated
from tests.emulator import gpu as emulator_gpu
from tests.layers import normal, relative_error
from tests.sandbox import ROOT, python

G, N, K = 4, 136, 384


def tokens(*shape, device="cpu"):
    return dg.per_token_cast_to_fp8(normal(*shape, K, device=device), False)


def weight(device="cpu", seed=1, cast=dg.per_block_cast_to_fp8, n=N):
    return cast(normal(n, K, device=device, seed=seed), False)


def experts(device="cpu"):
    return tuple(map(torch.stack, zip(*(weight(device, seed) for seed in range(1, G + 1)))))


def floats(pair):
    values, scales = pair
    if scales.shape[-2] != values.shape[-2]:
        scales = scales.repeat_interleave(128, -2)[..., : values.shape[-2], :]
    return values.double() * scales.repeat_interleave(128, -1)


def output(*shape, device="cpu"):
    return torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    ("cast", "options"),
    [
        (dg.per_block_cast_to_fp8, {"disable_ue8m0_cast": True}),
        (dg.per_block_cast_to_fp8, {"disable_ue8m0_cast": False, "compiled_dims": "", "c": None}),
        (dg.per_block_cast_to_fp8, {"recipe": (1, 128, 128), "compiled_dims": "mnk"}),
        (dg.per_block_cast_to_fp8, {"recipe_a": [1, 128], "recipe_b": [128, 128]}),
        (dg.per_token_cast_to_fp8, {"recipe": (1, 1, 128)}),
        (dg.per_token_cast_to_fp8, {"recipe_a": (1, 128), "recipe_b": (1, 128)}),
    ],
)
def test_dense_takes_recipes_and_hints(anywhere, cast, options):
    a, b, d = tokens(5, device=anywhere), weight(anywhere, cast=cast), output(5, N, device=anywhere)
    dg.fp8_gemm_nt(a, b, d, **options)
    assert relative_error(d, floats(a) @ floats(b).T) < 4e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("alpha", [None, -0.5])
@pytest.mark.parametrize("addend", ["none", "apart", "d"])
def test_dense_scales_by_alpha_and_adds_c(anywhere, addend, alpha, dtype):
    a, b = tokens(5, device=anywhere), weight(anywhere)
    start = 20 * normal(5, N, device=anywhere, seed=2).to(dtype)
    d = start.clone() if addend == "d" else torch.full_like(start, torch.nan)
    c = {"none": None, "apart": start.clone(), "d": d}[addend]
    dg.fp8_gemm_nt(a, b, d, c, alpha=alpha)
    assert relative_error(d, (alpha or 1) * floats(a) @ floats(b).T + (0 if c is None else start)) < 4e-3
    assert addend != "apart" or torch.equal(c, start)


@pytest.mark.parametrize("name", ["grouped_layout", "m_indices"])
def test_contiguous_takes_its_layout_under_either_name(anywhere, name):
    a, b, d = tokens(140, device=anywhere), experts(anywhere), output(140, N, device=anywhere)
    layout = {name: int32([2] * 128 + [1] * 12, anywhere)}
    dg.m_grouped_fp8_gemm_nt_contiguous(a, b, d, **layout, recipe=(1, 128, 128), disable_ue8m0_cast=True)
    x, w = floats(a), floats(b)
    assert relative_error(d, torch.cat([x[:128] @ w[2].T, x[128:] @ w[1].T])) < 4e-3


@pytest.mark.parametrize("counts", [(130, 0, 128, 5), (0, 0, 1, 0), (128, 128, 0, 0)], ids=str)
def test_contiguous_takes_the_prefix_sum_layout(anywhere, counts):
    x, spans, start = torch.zeros(640, K, dtype=torch.bfloat16, device=anywhere), [], 0
    for expert, count in enumerate(counts):
        spans.append(slice(start, start + count))
        x[spans[-1]] = normal(count, K, device=anywhere, seed=expert)
        start = dg.align(start + count, 128)
    a, b, d = dg.per_token_cast_to_fp8(x, False), experts(anywhere), output(640, N, device=anywhere)
    ends = int32([span.stop for span in spans], anywhere)
    dg.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True, expected_m_for_psum_layout=64)
    expected = torch.zeros_like(d, dtype=torch.float64)
    for span, w in zip(spans, floats(b)):
        expected[span] = floats(a)[span] @ w.T
    assert relative_error(d, expected) < 4e-3
    assert not d[(x == 0).all(1)].any()


def test_masked_under_its_older_name(anywhere):
    a, b, d = tokens(G, 8, device=anywhere), experts(anywhere), output(G, 8, N, device=anywhere)
    options = {"recipe_a": (1, 128), "recipe_b": (128, 128), "disable_ue8m0_cast": False}
    dg.fp8_m_grouped_gemm_nt_masked(a, b, d, int32([3] * G, anywhere), 3, **options)
    assert relative_error(d[:, :3], (floats(a) @ floats(b).mT)[:, :3]) < 4e-3 and d[:, 3:].isnan().all()


def test_casts_take_gran_k_and_pack_their_scales(anywhere):
    x = normal(3, 640, device=anywhere) * torch.logspace(0, 3, 640, device=anywhere)
    for cast in dg.per_token_cast_to_fp8, dg.per_channel_cast_to_fp8, dg.per_block_cast_to_fp8:
        assert torch.equal(cast(x, use_ue8m0=True, gran_k=128)[1], cast(x, True)[1])
    scales, packed = (dg.per_token_cast_to_fp8(x, True, 128, packs)[1] for packs in (False, True))
    assert packed.dtype == torch.int32 and packed.shape == (3, 2)
    exponents = packed.view(torch.uint8)
    assert torch.equal(2.0 ** (exponents[:, :5] - 127.0), scales) and (exponents[:, 5:] == 127).all()


def test_the_k_grouped_packer_takes_each_releases_arguments(anywhere):
    pack, ks = dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor, [256, 128]
    sf, sizes = torch.tensor([[1.0], [2.0], [4.0]], device=anywhere), int32(ks, anywhere)
    for packed in [
        pack(sf, ks_tensor=sizes, ks=ks),
        pack(sf, sizes, ks, 128),
        pack(sf, grouped_layout=sizes, ks_cpu=ks, gran_k=128, k_alignment=128, use_psum_layout=False),
    ]:
        assert packed.tolist() == [[128 << 8 | 127], [129]]


def test_transformed_scales_keep_their_values(anywhere):
    transform = dg.transform_sf_into_required_layout
    (_, by_token), (_, by_block) = tokens(5, device=anywhere), experts(anywhere)
    for sf in transform(by_token, 5, K, (1, 128, 128), is_sfa=True), transform(by_token, 5, K, (1, 128)):
        assert torch.equal(sf, by_token) and sf.stride() == (1, 8)
    options = {"recipe": (1, 128, 128), "num_groups": G, "is_sfa": False, "disable_ue8m0_cast": False}
    assert transform(sf=by_block, mn=N, k=K, **options) is by_block
    packed = dg.get_mn_major_tma_aligned_packed_ue8m0_tensor(by_token)
    assert transform(packed, 5, K, (1, 128)) is packed


def test_the_alignment_that_is_advised_can_be_set():
    dg.set_mk_alignment_for_contiguous_layout(dg.get_theoretical_mk_alignment_for_contiguous_layout(8, G))
    assert dg.get_mk_alignment_for_contiguous_layout() == dg.get_m_alignment_for_contiguous_layout() == 128


@pytest.mark.parametrize("kind", ["dense", "contiguous", "masked"])
def test_set_num_sms_limits_the_grid_until_it_is_set_back(emulator, monkeypatch, kind):
    a, b, d = tokens(G, 1024), experts(), output(G, 1024, N)
    rows, flat = tuple(each.flatten(0, 1) for each in a), d.flatten(0, 1)
    gemm, arguments = {
        "dense": (dg.fp8_gemm_nt, (rows, weight(), flat)),
        "contiguous": (dg.m_grouped_fp8_gemm_nt_contiguous, (rows, b, flat, int32([0] * len(flat)))),
        "masked": (dg.m_grouped_fp8_gemm_nt_masked, (a, b, d, int32([1024] * G), 1024)),
    }[kind]
    expected = floats(a) @ (floats(b).mT if kind == "masked" else floats(b)[0].T)
    grids, launch = [], emulator_gpu._Kernel.launch

    def recorded(kernel, blocks_x, *others):
        grids.append(blocks_x)
        launch(kernel, blocks_x, *others)

    monkeypatch.setattr(emulator_gpu._Kernel, "launch", recorded)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the emulated card is the current one
    with emulated(sm_count=8):
        whole = dg.get_num_sms()
        try:
            dg.set_num_sms(2)
            gemm(*arguments)
            assert dg.get_num_sms() == 2 and relative_error(d, expected) < 4e-3
        finally:
            dg.set_num_sms(whole)
        gemm(*arguments)
        assert dg.get_num_sms() == whole == 8
    assert grids[0] <= 2 * 2 and grids[1] >= 8  # an SM holds at most two blocks


@pytest.mark.parametrize("count", [0, -2, 10_000, 2.0, None])
def test_set_num_sms_refuses_what_the_card_lacks(device, count):
    before = dg.get_num_sms()
    with pytest.raises(kgen.KgenError, match=f"new_num_sms must be .*; got {count}"):
        dg.set_num_sms(count)
    assert dg.get_num_sms() == before


def test_the_documented_module_stands_in_for_the_package(tmp_path):
    blocks = (ROOT / "docs/migrating.md").read_text().split("```python\n")
    (source,) = (block.split("```")[0] for block in blocks if block.startswith("# deep_gemm.py"))
    (tmp_path / "deep_gemm.py").write_text(source)
    script = """
import importlib.util, deep_gemm
from deep_gemm.utils import per_block_cast_to_fp8
from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
from deep_gemm.utils.math import align
assert importlib.util.find_spec("deep_gemm")
assert deep_gemm.utils.layout.get_mn_major_tma_aligned_tensor is get_mn_major_tma_aligned_tensor
print(deep_gemm.fp8_gemm_nt.__module__, per_block_cast_to_fp8.__module__, align(5, 4))
"""
    gemm, cast, aligned = python("-c", script, cwd=tmp_path).split()
    assert gemm.startswith("kgen.") and cast.startswith("kgen.") and aligned == "8"


def callers():
    """Calls that are right until a keyword is added."""
    a, b, d, sf = tokens(G, 8), experts(), output(G, 8, N), torch.ones(2, 3)
    rows, x = (a[0][0], a[1][0]), normal(2, K)
    return {
        "dense": (dg.fp8_gemm_nt, rows, weight(), d[0]),
        "contiguous": (dg.m_grouped_fp8_gemm_nt_contiguous, rows, b, d[0], int32([0] * 8)),
        "no layout": (dg.m_grouped_fp8_gemm_nt_contiguous, rows, b, d[0]),
        "masked": (dg.m_grouped_fp8_gemm_nt_masked, a, b, d, int32([1] * G), 1),
        "token": (dg.per_token_cast_to_fp8, x, False),
        "channel": (dg.per_channel_cast_to_fp8, x, False),
        "block": (dg.per_block_cast_to_fp8, x, False),
        "pack": (dg.get_mn_major_tma_aligned_packed_ue8m0_tensor, sf),
        "pack by k": (dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor, sf, int32([256]), [256]),
        "transform": (dg.transform_sf_into_required_layout, sf, 2, K),
        "alignment": (dg.set_mk_alignment_for_contiguous_layout,),
    }


GEMM_REFUSALS = [
    ({"recipe": (1, 1, 32)}, r"recipe must be \(1, 1, 128\) or \(1, 128, 128\); got \(1, 1, 32\)"),
    ({"recipe": 128}, "recipe must be .*; got 128"),
    ({"recipe": (1, 1, 128)}, r"for this recipe, b\[1\] .* must have shape \[.*136, 3\]; got"),
    ({"recipe_a": (1, 32), "recipe_b": (1, 32)}, r"recipe_a must be \(1, 128\); got \(1, 32\)"),
    ({"recipe_a": (1, 128)}, "recipe_b must be .*; got None"),
    ({"recipe": (1, 128, 128), "recipe_b": (128, 128)}, "recipe must be None where"),
    ({"compiled_dims": "nxk"}, "compiled_dims must be .*; got 'nxk'"),
    ({"disable_ue8m0_cast": "no"}, "disable_ue8m0_cast must be True or False"),
    ({"epilogue": object()}, "epilogue must be None"),
]


@pytest.mark.parametrize(
    ("caller", "options", "message"),
    [
        *((gemm, *refusal) for gemm in ("dense", "contiguous", "masked") for refusal in GEMM_REFUSALS),
        ("dense", {"c": torch.ones(N)}, r"c must have shape \[8, 136\]; got \[136\]"),
        ("dense", {"alpha": "2"}, "alpha must be a number"),
        ("contiguous", {"use_psum_layout": True}, r"m_indices must have shape \[4\]; got \[8\]"),
        ("contiguous", {"grouped_layout": int32([0] * 8)}, "one of grouped_layout .* got both"),
        ("no layout", {}, "one of grouped_layout .* got neither"),
        ("no layout", {"grouped_layout": int32([0])}, r"grouped_layout must have shape \[8\]"),
        ("masked", {"enable_overlap": True, "signal": int32([0])}, "enable_overlap must be False"),
        ("masked", {"signal": int32([0])}, "signal must be None"),
        ("masked", {"max_block_n": 160}, "max_block_n must be 256"),
        *(
            (each, {"gran_k": 32}, "gran_k must be 128")
            for each in ("token", "channel", "block", "pack by k")
        ),
        ("token", {"use_packed_ue8m0": True}, "use_ue8m0 must be True where"),
        ("pack", {"psum_layout": int32([2])}, "psum_layout must be None"),
        ("pack by k", {"k_alignment": 32}, "k_alignment must be 128"),
        ("pack by k", {"use_psum_layout": True}, "use_psum_layout must be False"),
        ("pack by k", {"use_padded_sf_layout": True}, "use_padded_sf_layout must be False"),
        ("transform", {"recipe": (1, 32)}, r"recipe must be .*; got \(1, 32\)"),
        ("transform", {"recipe": (1, 1, 128)}, "is_sfa, .* must be True or False; got None"),
        ("transform", {"recipe": (1, 128), "is_sfa": True}, "is_sfa must be None"),
        ("transform", {"recipe": (1, 128), "num_groups": 2}, r"sf .* must have shape \[2, 2, 3\]"),
        ("alignment", {"new_value": 64}, "new_value must be 128, .*; got 64"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_before_any_launch(caller, options, message):
    function, *arguments = callers()[caller]
    with emulated() as gpu, pytest.raises(kgen.KgenError, match=message):
        function(*arguments, **options)
    assert not gpu.launched
