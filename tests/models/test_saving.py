"""A folder loads as its last whole save, or is refused."""

import pytest
import torch

import kgen
from tests.models.tiny import llama, load, logits


@pytest.mark.parametrize("layer", ["0.self_attn.q_proj", "1.mlp.up_proj"])
def test_a_model_whose_quantizing_failed_saves_as_what_it_is(layer, tmp_path):
    model = llama("cpu")
    weight = model.model.layers.get_submodule(layer).weight.data
    weight[0, 0] = torch.nan
    with pytest.raises(kgen.KgenError, match=layer):
        kgen.quantize_model(model, "w8a16", progress=False)
    weight[0, 0] = 0
    model.save_pretrained(tmp_path)
    if layer.startswith("0"):
        loaded = load(tmp_path, device="cpu", format="w8a16")
        kgen.quantize_model(model, "w8a16", progress=False)
    else:
        loaded = load(tmp_path, device="cpu", fuse=False)
    assert torch.equal(logits(loaded), logits(model))
