"""Every fixture decodes to what its own tools decode, and runs on the kernels."""

import pytest
import torch

import kgen
from kgen.checkpoints.methods import method_of
from kgen.checkpoints.reader import Reader
from kgen.common.tensors import to_nibbles
from tests.checkpoints.files import NAMES, opened
from tests.layers import assert_matches_reference, normal, relative_error, same_layer

# What quantizing normal tokens costs: about 2^-7 in int8, 2^-5 in e4m3 and a tenth in four bits.
TOKEN_ERRORS = {"w2a8": 0.015, "w8a8": 0.015, "fp8": 0.04, "w4a4": 0.12}


def test_no_layer_fixture_is_left_out(fixtures):
    found = {folder.name for folder in (fixtures / "checkpoints").iterdir()}
    assert {name for name in found if not name.startswith("llama")} == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_fixture_decodes_to_its_expected_weight(fixtures, name):
    file = opened(fixtures, name)
    w = kgen.from_checkpoint(file.tensors, file.config, shape=file.weight.shape)
    assert w.format == method_of(file.config).layouts[0].format  # which is what prebuild goes by
    if name.startswith("orbitquant"):
        assert relative_error(w.dequantize(), file.weight) < 0.004  # the codebook's fit to int8
    else:
        assert torch.equal(w.dequantize().to(file.weight.dtype), file.weight)
    assert same_layer(kgen.Weight.from_state_dict(w.state_dict())._plain(), w._plain())


@pytest.mark.parametrize("name", NAMES)
def test_a_fixture_runs_on_the_kernels(fixtures, device, name):
    file = opened(fixtures, name, device)
    w, bias, _ = Reader(file.config).load("layer", file.tensors)
    x = normal(5, w.shape[1], dtype=torch.float16)
    if "input_scale" in file.tensors:
        x = x * (file.tensors["input_scale"].item() * 100)  # within the range that it was calibrated for
    y = kgen.linear(x.to(device), w, bias)
    assert_matches_reference(y, x.to(device), w, bias)
    expected = x.float() @ file.weight.float().T + (0 if bias is None else file.tensors["bias"].cpu())
    assert relative_error(y, expected) < TOKEN_ERRORS.get(w.format.scheme, 0.003)


@pytest.mark.parametrize("name", ["bitnet_bitlinear", "bitnet_autobitlinear"])
def test_bitnet_gives_its_own_layers_output(fixtures, device, name):
    file = opened(fixtures, name, device)
    y = kgen.linear(file.input.to(device), kgen.from_checkpoint(file.tensors, file.config))
    assert relative_error(y, file.output) < 1e-5


def test_orbitquant_derives_its_own_rotation_and_levels(fixtures, device):
    file = opened(fixtures, "orbitquant_w4a4", device)
    w = kgen.from_checkpoint(file.tensors, file.config)
    layer = w.to("cpu")._plain()
    assert torch.equal(layer.tensors["permutation"], file.permutation)
    assert torch.equal(layer.tensors["signs"], file.signs)
    assert torch.equal(to_nibbles(layer.codes).flatten(), file.tensors["packed_weight_indices"].cpu())
    midpoints = (file.centroids[1:] + file.centroids[:-1]) / 2
    assert torch.allclose(layer.tensors["boundaries"], midpoints, rtol=1e-4, atol=1e-8)
    assert relative_error(kgen.linear(file.input.to(device), w), file.output) < 0.006


@pytest.mark.parametrize("name", ["gptq_w3_g128_asym", "gptq_w3_g32_descact", "ct_w3a16_padded"])
def test_three_bit_codes_that_cross_words_reach_the_output(fixtures, device, name):
    file = opened(fixtures, name, device)
    columns = [10, 21, 32 + 10, 352 + 21, 383]
    x = torch.eye(384, dtype=torch.float16)[columns].to(device)
    y = kgen.linear(x, kgen.from_checkpoint(file.tensors, file.config))
    assert torch.equal(y.cpu().to(file.weight.dtype), file.weight[:, columns].T)


def test_a_weight_shares_no_memory_with_the_file(fixtures):
    file = opened(fixtures, "ct_fp8_tensor_static")
    w = kgen.from_checkpoint(file.tensors, file.config)
    before = w.state_dict()
    for tensor in file.tensors.values():
        tensor.view(torch.uint8).zero_()
    assert all(torch.equal(tensor, before[name]) for name, tensor in w.state_dict().items())
