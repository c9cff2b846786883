import copy
import io
import json
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kgen
from kgen import Activation, Format, Weight
from kgen.formats.activations.rotated import seeded_rotation
from tests.layers import DEFAULTS, FORMATS, formats, random_layer, same_layer


def weight(format, n=6, k=160, seed=0):
    return Weight._from_plain(random_layer(Format(format) if isinstance(format, str) else format, n, k, seed))


def rotated(seed, **keywords):
    permutation, signs = seeded_rotation(64, seed)
    codes = torch.zeros(2, 64, dtype=torch.uint8)
    return Weight.from_codes("w4a4", codes, torch.ones(2), permutation=permutation, signs=signs, **keywords)


def addresses(w):
    return {tensor.data_ptr() for tensor in w.tensors.values()}


def through_torch_save(w):
    file = io.BytesIO()
    torch.save(w, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_safetensors(w):
    return Weight.from_state_dict(safetensors.torch.load(safetensors.torch.save(w.state_dict())))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_copies_are_equal_and_independent(format):
    w = weight(format)
    w._bindings[None] = lambda: "addresses, which no copy may inherit"
    for twin in (
        copy.deepcopy(w),
        pickle.loads(pickle.dumps(w)),
        through_torch_save(w),
        through_safetensors(w),
    ):
        assert same_layer(twin._plain(), w._plain()) and twin._input_key == w._input_key
        assert not twin._bindings and not addresses(twin) & addresses(w)


def test_version_1_of_the_saved_form_keeps_its_meaning():
    options = {"group_size": 32, "symmetric": False, "scale_bits": 16}
    header = json.dumps({"version": 1, "scheme": "w3a16", "options": options, "shape": [1, 3]})
    state = {
        "header": torch.tensor(list(header.encode()), dtype=torch.uint8),
        "codes": torch.tensor([[0b10_111_001, 0b1]], dtype=torch.uint8),
        "scales": torch.tensor([[0.5]]),
        "zeros": torch.tensor([[2]], dtype=torch.int16),
    }
    w = Weight.from_state_dict(state)
    assert w.dequantize().tolist() == [[-0.5, 2.5, 2.0]]
    torch.testing.assert_close(w.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("header", None, "state must hold 'header'"),
        ("header", lambda t: t[:-1], "must describe a weight"),
        ("header", lambda t: torch.tensor(list(b'{"version": 2}'), dtype=t.dtype), "version 1; got 2"),
        ("signs", None, "must hold .*'signs'"),
        ("codes", lambda t: t[:, 1:], r"state\['codes'\] must have shape \[6, 80\]; got \[6, 79\]"),
        ("scales", torch.Tensor.half, r"state\['scales'\] must be torch.float32"),
        ("permutation", lambda t: t + 1, "permutation must be from 0 to 159; got values from 1 to 160"),
        ("permutation", lambda t: t // 2, "permutation must hold each of 0 to 159 once"),
    ],
)
def test_a_damaged_state_is_refused(name, change, message):
    state = weight("w4a4").state_dict()
    tensor = state.pop(name)
    with pytest.raises(kgen.KgenError, match=message):
        Weight.from_state_dict(state | ({name: change(tensor)} if change else {}))


def test_from_codes_widens_rather_than_rounds():
    codes, zeros = torch.ones(2, 8, dtype=torch.int64), torch.zeros(2, 1, dtype=torch.int32)
    scales = torch.tensor([[0.1], [0.3]])
    assert Weight.from_codes("w8a16", codes, scales.half(), zeros).format == Format("w8a16")
    assert Weight.from_codes("w8a16", codes, scales.half(), zeros + 256).format.scale_bits == 32
    assert torch.equal(Weight.from_codes("w8a16", codes, scales, zeros).dequantize(), scales.expand(2, 8))
    for format, options in (Format("w8a16"), {}), ("w8a16", {"scale_bits": 16}):
        with pytest.raises(kgen.KgenError, match="pass scale_bits=32"):
            Weight.from_codes(format, codes, scales, zeros, **options)


def test_from_codes_copies_and_detaches():
    codes, scales = torch.ones(2, 128, dtype=torch.int8), torch.nn.Parameter(torch.tensor(2.0))
    w = Weight.from_codes("w8a8", codes, scales)
    codes.zero_(), scales.data.zero_()
    assert (w.dequantize() == 2).all() and not any(t.requires_grad for t in w.tensors.values())


ONES, BOOK = torch.ones(2, 8, dtype=torch.int32), torch.arange(16)
NANS = (ONES * torch.nan).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("w2a8", {"codes": 2 * ONES}, "codes of w2a8 must be from -2 to 1; got values from 2 to 2"),
        ("w4a4", {"codes": -ONES}, "codes of w4a4 must be from 0 to 15"),
        ("w8a8", {"codes": ONES.float()}, "codes must be .* got torch.float32"),
        ("fp8", {}, "codes must be torch.float8_e4m3fn"),
        ("fp8", {"codes": NANS, "scales": torch.ones(1, 1)}, "codes must be finite"),
        ("w8a8", {"scales": torch.ones(1, 2)}, r"scales must have shape \[2\] .* got \[1, 2\]"),
        ("w8a8", {"scales": torch.tensor([1, torch.inf])}, "scales must be finite"),
        ("w8a8", {"zeros": ONES[:, 0]}, "zeros must be None: .*w8a8.* has none"),
        ("w8a8", {"signs": ONES[0]}, "signs must be None"),
        ("w4a16", {}, "zeros must be given"),
        ("w4a16", {"zeros": 17 * ONES[:, 0]}, "zeros must be from 0 to 16"),
        ("w4a16", {"zeros": ONES[:, 0], "symmetric": True}, "zeros of a symmetric format"),
        ("w4a4", {"block_size": 16}, "block_size must divide K = 8"),
        ("w4a4", {"codebook": BOOK}, "codebook and step must be given together"),
        ("w4a4", {"codebook": -BOOK, "step": 1.0}, "boundaries must be given"),
        ("w4a4", {"boundaries": -torch.arange(15.0)}, "boundaries must ascend"),
        ("w4a4", {"permutation": torch.arange(8), "signs": 0 * ONES[0]}, "signs must all be 1 or -1"),
    ],
)
def test_from_codes_names_what_is_wrong(scheme, changes, message):
    with pytest.raises(kgen.KgenError, match=message):
        Weight.from_codes(scheme, **{"codes": ONES, "scales": torch.ones(2)} | changes)


def test_copy_keeps_addresses_and_follows_the_rotation():
    with torch.inference_mode():
        w = rotated(0)
    before, other = addresses(w), rotated(1)
    assert w._input_key != other._input_key
    assert w.copy_(other) is w and addresses(w) == before
    assert same_layer(w._plain(), other._plain()) and w._input_key == other._input_key
    with pytest.raises(kgen.KgenError, match=r"other must be Format\('w4a4'\) of shape \[2, 64\]"):
        w.copy_(weight("w4a4"))


def test_input_keys_follow_the_activation_side_alone():
    shared = {"activation_codebook": BOOK, "activation_step": 1.0}
    assert rotated(0, **shared)._input_key == rotated(0, codebook=-BOOK, step=2.0, **shared)._input_key
    assert len({rotated(0, **keywords)._input_key for keywords in ({}, shared, {"block_size": 32})}) == 3
    assert weight("w2a8")._input_key == weight("w8a8", n=9)._input_key != weight("w8a8", k=32)._input_key
    by_row, rounded = Format("fp8", weight_scale="row"), Format("fp8", ue8m0=True)
    assert weight(by_row)._input_key == weight("fp8")._input_key != weight(rounded)._input_key


def test_with_tensors_lives_in_the_callers_parameters():
    w = weight("w8a8")
    owned = {name: torch.nn.Parameter(t.clone(), requires_grad=False) for name, t in w.tensors.items()}
    adopted = w.with_tensors(owned)
    owned["scales"].mul_(2)
    owned["codes"].data = torch.empty(0, dtype=torch.uint8)
    assert torch.equal(adopted.dequantize(), 2 * w.dequantize())
    for scales, message in (torch.ones(7)[1:], "multiple of 16 bytes"), (torch.ones(5), "shape"):
        with pytest.raises(kgen.KgenError, match=message):
            w.with_tensors(w.tensors | {"scales": scales})


def splits_groups(w, start, stop):
    """Whether 8-bit tokens would have to be gathered: even the format's smallest groups would be uneven."""
    if not (w._weights.grouped and w._weights.activations.quantized):
        return False
    size, smallest = w.format.group_size, min(filter(None, w._weights.options["group_size"]))
    return start % smallest and start // size != (stop - 1) // size


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(formats, st.integers(0, 1), st.sampled_from([0, 5, 32, 96, 128, 192, 256]), st.integers(1, 200))
def test_a_shard_is_exact_or_refused(format, dim, start, length):
    w, stop = weight(format, 300, 300), min(start + length, 300)
    splits_blocks = start % 128 and start // 128 != (stop - 1) // 128
    if (dim and format.scheme == "w4a4") or (format.options.get("weight_scale") == "block" and splits_blocks):
        with pytest.raises(kgen.KgenError, match="start must be a multiple|rotation"):
            w.shard(dim, start, stop)
    elif dim and splits_groups(w, start, stop):
        with pytest.raises(kgen.KgenError, match="only floats can be gathered"):
            w.shard(dim, start, stop)
    else:
        assert torch.equal(
            w.shard(dim, start, stop).dequantize(), w.dequantize().narrow(dim, start, stop - start)
        )


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_cat_is_exact(format):
    parts = [weight(format, n, seed=n) for n in (128, 256, 7)]
    assert torch.equal(Weight.cat(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


def test_cat_widens_scales_and_refuses_what_cannot_share_an_input():
    wide = Format("w4a16", scale_bits=32)
    assert Weight.cat([weight("w4a16"), weight(wide)]).format == wide
    for parts, message in [
        ([], "at least one"),
        ([rotated(0), rotated(1)], r"weights\[1\] must have the same permutation"),
        ([weight("w4a8"), weight("w8a8")], r"weights\[1\] must be Format\('w4a8'\)"),
        ([weight("w4a8"), weight("w4a8", k=32)], "must have K = 160"),
        ([weight("fp8"), weight("fp8")], r"weights\[0\] must end on a scale block"),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            Weight.cat(parts)


def test_to_takes_only_devices():
    w = weight("w4a8")
    assert w.to("cpu") is w
    with pytest.raises(kgen.KgenError, match="device must be the CPU or a CUDA device; got torch.float16"):
        w.to(torch.float16)


def test_activation_checks_its_layout():
    values = torch.zeros(2, 3, 640, dtype=torch.int8)
    assert Activation(values, torch.ones(2, 3, 1), "w8a8", torch.float16).scales.shape == (2, 3)
    e4m3 = values.view(torch.float8_e4m3fn)
    for arguments, message in [
        ((values, torch.ones(6), "w8a8", torch.float16), r"must have shape \[2, 3\] .* got \[6\]"),
        ((values, torch.ones(2, 3), "w4a4", torch.float16), "values must be torch.uint8"),
        ((values, torch.ones(2, 3), "w4a16", torch.float16), "format must quantize its activations"),
        ((values, torch.ones(2, 3), "w8a8", torch.int8), "dtype must be"),
        ((e4m3, torch.ones(2, 3, 5).int(), "fp8", torch.float16), r"must have shape \[2, 3, 2\]"),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            Activation(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("format", DEFAULTS, ids=str)
def test_the_gpu_packs_and_saves_as_the_cpu_does(format):
    layer = random_layer(format, 130, 600)
    w = Weight._from_plain(layer).to("cuda")
    repacked = Weight.from_state_dict(w.state_dict())
    assert repacked.device.type == "cuda" and same_layer(repacked._plain(), layer)
    assert all(torch.equal(tensor, w.tensors[name]) for name, tensor in repacked.tensors.items())


@pytest.mark.gpu
def test_writing_a_weight_is_refused_during_capture():
    source = torch.ones(8, 64, device="cuda")
    w, graph = kgen.quantize(source, "w8a8"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for write in (
            lambda: w.copy_(w),
            lambda: kgen.quantize(source, "w8a8"),
            lambda: w.with_tensors(w.tensors),
        ):
            with pytest.raises(kgen.KgenError, match="outside CUDA graph capture"):
                write()
        doubled = 2 * source
    graph.replay()
    assert (doubled == 2).all()
