import itertools

import pytest
import torch

import kgen
from kgen.compat import deep_gemm as dg
from tests.emulator import emulated
from tests.layers import integers, normal, relative_error, vector

E4M3 = torch.float8_e4m3fn
pack = dg.get_mn_major_tma_aligned_packed_ue8m0_tensor
pack_grouped = dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
CASTS = {
    "token": dg.per_token_cast_to_fp8,
    "channel": dg.per_channel_cast_to_fp8,
    "block": dg.per_block_cast_to_fp8,
}
TILES = {"token": (1, 128), "channel": (128, 1), "block": (128, 128)}


def powers_of_two(*shape, device):
    return (integers(1, 255, *shape, device=device).int() << 23).view(torch.float32)


def exponent_words(sf):
    exponents = (sf.view(torch.int32) >> 23).to(torch.uint8)
    padded = exponents.new_zeros(*sf.shape[:-1], dg.align(sf.shape[-1], 4))
    padded[..., : sf.shape[-1]] = exponents
    return padded.view(torch.int32)


def check_layouts(shape, device):
    by_row = powers_of_two(*shape, device=device)
    pitch = dg.get_tma_aligned_size(shape[-2], 4)
    for sf in by_row, by_row.mT.contiguous().mT:
        for out, expected in (pack(sf), exponent_words(sf)), (dg.get_mn_major_tma_aligned_tensor(sf), sf):
            assert out.dtype == expected.dtype and torch.equal(out, expected)
            assert out.stride() == (out.shape[-1] * pitch, 1, pitch)[-len(shape) :]


def check_grouped(mn, ks, device):
    heights = [dg.ceil_div(k, 128) for k in ks]
    sf = powers_of_two(sum(heights), mn, device=device)
    packed = pack_grouped(sf, torch.tensor(ks, dtype=torch.int32, device=device), ks)
    expected = torch.cat([exponent_words(group.T).T for group in sf.split(heights) if len(group)])
    assert packed.is_contiguous() and torch.equal(packed, expected)


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("kind", ["token", "channel"])
def test_cast_vectors(anywhere, fixtures, kind, ue8m0):
    v = vector(fixtures, f"fp8_{kind}_ue{ue8m0:d}", anywhere)
    q, sf = CASTS[kind](v.x, use_ue8m0=ue8m0)
    assert torch.equal(q.view(torch.uint8), v.q) and torch.equal(sf, v.sf)


@pytest.mark.parametrize(("rows", "columns", "dtype"), [(130, 264, torch.float16), (200, 131, torch.float32)])
@pytest.mark.parametrize("kind", CASTS)
def test_casts_of_ragged_transposed_matrices(anywhere, kind, rows, columns, dtype):
    x = normal(columns, rows, dtype=dtype).T * torch.logspace(-7, 2, rows, dtype=dtype)[:, None]
    q, sf = CASTS[kind](x.to(anywhere), False)
    largest = torch.nn.functional.max_pool2d(x.float().abs()[None], TILES[kind], ceil_mode=True)[0]
    assert q.is_contiguous() and sf.is_contiguous()
    assert torch.equal(sf.cpu(), largest.clamp_min(1e-4) * (1 / 448))
    spread = torch.kron(sf.cpu(), torch.ones(TILES[kind]))[:rows, :columns]
    assert torch.equal(q.cpu().float(), (x.float() * spread.reciprocal()).to(E4M3).float())


def test_packing_vectors(anywhere, fixtures):
    v = vector(fixtures, "pack_ue8m0", anywhere)
    assert torch.equal(pack(v.sf), v.packed)
    v = vector(fixtures, "pack_ue8m0_k_grouped", anywhere)
    assert torch.equal(pack_grouped(v.sf, v.ks, v.ks.tolist()), v.packed)


@pytest.mark.parametrize("shape", [(1, 1), (33, 1), (64, 56), (2, 65, 57), (3, 5, 130)], ids=str)
def test_layouts(anywhere, shape):
    check_layouts(shape, anywhere)


@pytest.mark.parametrize(("mn", "groups"), [(1, 1), (1030, 5), (12, 128), (7, 131)])
def test_k_grouped_layout(anywhere, mn, groups):
    check_grouped(mn, [640, *(64 * integers(0, 20, groups - 1).int()).tolist()], anywhere)


def test_empty_inputs_give_empty_outputs(anywhere):
    x, no_groups = torch.empty(0, 256, device=anywhere), torch.empty(0, dtype=torch.int32, device=anywhere)
    assert [cast(x, True)[1].shape for cast in CASTS.values()] == [(0, 2), (0, 256), (0, 2)]
    assert pack(x).shape == (0, 64) and pack_grouped(x, no_groups, []).shape == (0, 256)


def test_sizes_on_the_device_that_disagree_with_the_hosts_stay_in_bounds():
    sf = powers_of_two(5, 9, device="cpu")
    with emulated() as gpu:  # which faults on a stray address
        packed = pack_grouped(sf, torch.tensor([512, 2**31 - 1], dtype=torch.int32), [512, 128])
    assert torch.equal(packed, exponent_words(sf.T).T)
    assert "pack_fp32_into_ue8m0" in gpu.launched[0].name  # DeepGEMM's benchmarks look for it


@pytest.mark.gpu
def test_the_originals_layout_cases():
    for mn, k, batch in itertools.product([4096, 4097, 8192], [128, 7168, 7296], [(), (2,), (4,)]):
        check_layouts((*batch, mn, k // 128), "cuda")
    for mn, groups in itertools.product([4096, 7168], [16, 72, 128]):
        check_grouped(mn, (128 * integers(1, 20, groups).int()).tolist(), "cuda")


def test_gemm_vector(anywhere, fixtures):
    v = vector(fixtures, "fp8_gemm", anywhere)
    d = torch.empty_like(v.out)
    dg.fp8_gemm_nt((v.x.view(E4M3), v.x_sf), (v.w.view(E4M3), v.w_sf), d)
    assert relative_error(d, v.out) < 4e-3


@pytest.mark.parametrize(("m", "k"), [(5, 640), (130, 656), (5, 131), (40, 131)])
def test_gemm_takes_every_scale_layout(anywhere, m, k):
    n, growth = 136, torch.logspace(0, 2, k, device=anywhere)
    a, a_sf = dg.per_token_cast_to_fp8(normal(m, k, device=anywhere) * growth, True)
    weight = normal(n, k, device=anywhere, seed=1) / growth
    weight[128:] *= 4
    b, b_sf = dg.per_block_cast_to_fp8(weight, True)
    by_row = b_sf.repeat_interleave(128, 0)[:n]
    left, right = (q.double() * sf.repeat_interleave(128, 1)[:, :k] for q, sf in [(a, a_sf), (b, by_row)])
    mn_major = dg.get_mn_major_tma_aligned_tensor
    for a_scales, b_scales in [
        (a_sf, b_sf),
        (mn_major(a_sf), mn_major(b_sf)),
        (pack(a_sf), pack(b_sf)),
        (pack(a_sf), pack(by_row)),
    ]:
        d = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=anywhere)
        dg.fp8_gemm_nt((a, a_scales), (b, b_scales), d)
        assert relative_error(d, left @ right.T) < 4e-3


def test_a_gpu_without_fp8_says_so():
    with emulated("sm_80"):
        for cast in CASTS.values():
            with pytest.raises(kgen.KgenError, match="FP8 tensor cores"):
                cast(normal(2, 128), False)


Q, SF = torch.ones(4, 256).to(E4M3), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (dg.fp8_gemm_nt, (Q, (Q, SF), SF), "a must be a pair"),
        (dg.fp8_gemm_nt, ((Q, SF.T), (Q, SF), SF), r"a\[1\] of torch.float32 must have shape \[4, 2\]"),
        (dg.fp8_gemm_nt, ((Q, SF), (Q, SF.int()), SF), r"b\[1\] .* \[1, 1\] or \[4, 1\]; got \[4, 2\]"),
        (dg.fp8_gemm_nt, ((Q, SF), (Q.T, SF), SF), r"b\[0\] must have shape \[N, 256\]"),
        (dg.fp8_gemm_nt, ((Q, SF), (Q, SF), SF), r"d must have shape \[4, 4\]"),
        (dg.per_block_cast_to_fp8, (SF[0], True), r"x must have shape \[N, K\]"),
        (dg.per_token_cast_to_fp8, (SF, "yes"), "use_ue8m0 must be True or False"),
        (pack, (SF.half(),), "sf must be torch.float32"),
        (pack, (SF[0],), "sf must have two or three dimensions"),
        (pack_grouped, (SF, torch.ones(1).int(), [384]), r"sf must have shape \[3, mn\]"),
        (pack_grouped, (SF, torch.ones(2).int(), [640, -128]), "each of ks must be from 0"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(kgen.KgenError, match=message):
        function(*arguments)
