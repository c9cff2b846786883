"""get_kernel's arguments, and what a Kernel takes and refuses."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

import kgen
from kgen.kernels import space
from kgen.kernels.mainloops import MmaSpec, WgmmaRsSpec, WgmmaSsSpec
from kgen.kernels.problem import Problem
from tests.emulator import emulated
from tests.layers import assert_matches_reference, normal, random_weight

N, K = 40, 256
ARGUMENTS = {"format": "w4a16", "m": 8, "n": N, "k": K, "arch": "sm_90a"}
LAYER = Problem(kgen.Format("w4a16"), N, K, "sm_90a")
MMA, WGMMA = MmaSpec(LAYER, 8, 1, 1, 2, 1), WgmmaRsSpec(LAYER, 1, 1, 8)


def test_equal_requests_share_one_kernel_however_they_are_spelled():
    kernel = kgen.get_kernel(**ARGUMENTS)
    for same in [
        {"format": kgen.Format("w4a16", group_size=64), "group_size": 128},
        {"m": torch.tensor(8), "arch": "sm_90"},
        {"dtype": torch.bfloat16, "out_dtype": "bf16"},
    ]:
        assert kgen.get_kernel(**ARGUMENTS | same) is kernel
    for other in {"group_size": 64}, {"out_dtype": torch.float32}, {"arch": "sm_80"}, {"spec": MMA}:
        assert kgen.get_kernel(**ARGUMENTS | other) is not kernel
    assert kernel.spec.name in kernel.source and kernel.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "w5a5"}, ValueError, "scheme must be one of"),
        ({"format": ["w4a4"]}, TypeError, "format must be"),
        ({"group_size": [64]}, ValueError, "group_size must be one of"),
        ({"groupsize": 64}, ValueError, "no option 'groupsize'"),
        ({"format": "w4a4", "block_size": 512}, ValueError, "block_size must divide K = 256"),
        ({"m": -1}, ValueError, "m must be from 0"),
        ({"m": 8.0}, TypeError, "m must be an integer"),
        ({"m": torch.tensor(8.0)}, TypeError, "m must be an integer"),
        ({"n": True}, TypeError, "n must be an integer"),
        ({"n": 0}, ValueError, "n must be from 1"),
        ({"k": torch.tensor([1, 2])}, TypeError, "k must be an integer"),
        ({"k": 131072}, ValueError, "k must be from 1 to 131071"),
        ({"dtype": torch.float32}, TypeError, "dtype must be bfloat16 or float16 for w4a16"),
        ({"dtype": None}, TypeError, "dtype must be"),
        ({"out_dtype": [torch.float16]}, TypeError, "out_dtype must be"),
        ({"arch": 90}, ValueError, "arch must be one of"),
        ({"format": "fp8", "arch": "sm_80"}, RuntimeError, "FP8 tensor cores"),
        ({"device": "cpu"}, ValueError, "device must be a CUDA device"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"device": 99}, RuntimeError, "cuda:99"),
        ({"spec": MMA.tiling}, TypeError, "spec must be a Kernel's spec"),
        ({"spec": MMA, "n": 41}, ValueError, "spec must be for"),
        ({"spec": replace(MMA, depth=[1])}, TypeError, "must be integers"),
        ({"spec": replace(MMA, warps_k=0)}, ValueError, "must be positive"),
        ({"spec": replace(MMA, depth=10**9)}, ValueError, "more registers"),
        ({"spec": replace(MMA, fused=True)}, ValueError, "no prologue to fuse"),
        ({"spec": replace(MMA, fused=-1)}, ValueError, "by warp or not at all"),
        ({"spec": replace(WGMMA, columns=12)}, ValueError, "no such width"),
        ({"spec": replace(WGMMA, split=-1, pair=-1)}, ValueError, "a cluster is"),
        ({"spec": replace(WGMMA, resident=1000)}, ValueError, "more registers"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message) as raised:
        kgen.get_kernel(**ARGUMENTS | change)
    assert isinstance(raised.value, kgen.KgenError)


def test_without_a_gpu_the_error_says_to_name_an_architecture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(kgen.KgenError, match='arch="sm_90a"'):
        kgen.get_kernel("w4a4", 1, N, K)


def test_a_kernel_is_not_made_by_hand():
    with pytest.raises(kgen.KgenError, match="get_kernel"):
        kgen.Kernel("w4a4", 1, N, K)


def test_a_kernel_is_right_for_every_m_and_for_either_kind_of_input(device):
    kernel, w = kgen.get_kernel("w8a8", 1, N, K), random_weight("w8a8", N, K, device)
    for m in 0, 1, 5:
        x = normal(m, K, device=device)
        assert_matches_reference(kernel(x, w), x, w)
        assert_matches_reference(copy.deepcopy(kernel)(kgen.quantize_activation(x, w), w), x, w)


@pytest.mark.parametrize(
    ("scheme", "kind", "options"),
    [
        ("w4a4", MmaSpec, (3, 1, 3, 3, 3, True)),
        ("w3a16", MmaSpec, (12, 1, 1, 3, 1)),
        ("w4a16", WgmmaRsSpec, (1, 3, 24, 1, 1, 3)),
        ("fp8", WgmmaSsSpec, (1, 1, 40, 5)),
    ],
)
def test_a_spec_that_selection_never_offers_is_what_runs(emulator, scheme, kind, options):
    spec = kind(Problem(kgen.Format(scheme), 139, 1100, "sm_90a"), *options)
    w, x = random_weight(scheme, 139, 1100, "cpu"), normal(spec.tokens + 3, 1100)
    with emulated() as gpu:
        kernel = kgen.get_kernel(scheme, 1, 139, 1100, spec=spec)
        assert_matches_reference(kernel(x, w), x, w)
    assert kernel.spec == spec and gpu.launched[-1].source == kernel.source


def test_a_kernel_refuses_what_it_was_not_made_for(device):
    kernel, w = kgen.get_kernel("w8a8", 8, N, K), random_weight("w8a8", N, K, device)
    x = normal(8, K, device=device)
    kernel(x, w)
    for arguments, message in [
        ((x, random_weight("w4a8", N, K, device)), "w must have this kernel's format"),
        ((x, random_weight("w8a8", N + 1, K, device)), r"w must have shape \[40, 256\]"),
        ((x, x), "w must be a kgen.Weight"),
        ((None, w), "x must be a torch.Tensor"),
        ((x.half(), w), "x must be torch.bfloat16"),
        ((kgen.quantize_activation(x.half(), w), w), "x must come from torch.bfloat16"),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            kernel(*arguments)
    with pytest.raises(kgen.KgenError, match="out must be torch.bfloat16"):
        kernel(x, w, out=x.new_empty(8, N).float())


def test_a_kernel_runs_only_on_its_architecture(emulator):
    kernel, w, x = kgen.get_kernel(**ARGUMENTS), random_weight("w4a16", N, K, "cpu"), normal(8, K)
    with emulated():
        assert_matches_reference(kernel(x, w), x, w)
    with pytest.raises(kgen.KgenError, match="sm_90a; got cpu"):
        kernel(x, w)
    with emulated("sm_80"), pytest.raises(kgen.KgenError, match=r"sm_90a; got cpu \(sm_80\)"):
        kernel(x, w)


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("wanted", ["x", "bias"])
def test_a_gradient_through_a_kernel_is_refused_and_not_dropped(device, wanted, with_out):
    kernel, w = kgen.get_kernel("w8a8", 8, N, K), random_weight("w8a8", N, K, device)
    inputs = {"x": normal(8, K, device=device), "bias": normal(N, device=device)}
    expected = kernel(w=w, **inputs)
    inputs[wanted].requires_grad_()
    y = kernel(w=w, **inputs, out=normal(8, 2 * N, device=device)[:, :N] if with_out else None)
    assert torch.equal(y, expected)
    with pytest.raises(kgen.KgenError, match="no gradient"):
        (y.sum() + inputs[wanted].sum()).backward()


def test_a_kernels_first_call_can_be_traced_whole(device):
    kernel, w = kgen.get_kernel("w8a8", 7, N, K), random_weight("w8a8", N, K, device)
    x = normal(7, K, device=device)
    compiled = torch.compile(lambda x: kernel(x, w), backend="eager", fullgraph=True)
    assert_matches_reference(compiled(x), x, w)


@pytest.mark.parametrize("chosen", [False, True])
def test_a_kernel_pickles_after_a_call(chosen, device):
    kernel = kgen.get_kernel("w8a8", 4, 32, 256, device=device)
    if chosen:
        other = next(spec for spec in space.candidates(kernel.spec.layer, 4) if spec != kernel.spec)
        kernel = kgen.get_kernel("w8a8", 4, 32, 256, device=device, spec=other)
    x, w = normal(4, 256, device=device), random_weight("w8a8", 32, 256, device)
    y, twin = kernel(x, w), pickle.loads(pickle.dumps(kernel))
    assert twin.spec == kernel.spec and torch.equal(twin(x, w), y)
