"""A folder loads as its last whole save, or is refused."""

import copy
import gc
import pickle
import weakref
from unittest.mock import patch

import pytest
import torch

import kgen
from tests.models.tiny import llama, load, logits, transformers

SIZES = ["100KB", "150KB", "1GB"]


def quantized(seed):
    return kgen.quantize_model(llama("cpu", seed), "w8a16", progress=False)


def interrupt(model, folder, size, after):
    """Stops a save once it has written `after` files of tensors."""
    write = transformers.modeling_utils.safe_save_file

    def failing(*args, **kwargs):
        if spy.call_count > after:
            raise KeyboardInterrupt
        write(*args, **kwargs)

    with (
        patch("transformers.modeling_utils.safe_save_file", side_effect=failing) as spy,
        pytest.raises(KeyboardInterrupt),
    ):
        model.save_pretrained(folder, max_shard_size=size)


@pytest.mark.parametrize("first", SIZES)
@pytest.mark.parametrize("second", SIZES)
def test_the_later_of_two_saves_loads(first, second, tmp_path):
    quantized(0).save_pretrained(tmp_path, max_shard_size=first)
    quantized(1).save_pretrained(tmp_path, max_shard_size=second)
    assert torch.equal(logits(load(tmp_path, device="cpu")), logits(quantized(1)))


@pytest.mark.parametrize(
    ("first", "second", "after"), [("100KB", "100KB", 2), ("1GB", "100KB", 2), ("1GB", "1GB", 0)]
)
def test_an_interrupted_save_is_refused_until_it_is_repeated(first, second, after, tmp_path):
    quantized(0).save_pretrained(tmp_path, max_shard_size=first)
    quantized(1).save_pretrained(tmp_path / "other")
    loaded = load(tmp_path / "other", device="cpu")
    for model in (quantized(1), loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(quantized(1)))):
        interrupt(model, tmp_path, second, after)
        with pytest.raises(kgen.KgenError, match="did not finish"):
            load(tmp_path, device="cpu")
        model.save_pretrained(tmp_path, max_shard_size=second)
        assert torch.equal(logits(load(tmp_path, device="cpu")), logits(model))


def test_float_shards_over_a_single_file_load_only_when_whole(tmp_path):
    llama("cpu", 0).save_pretrained(tmp_path)
    interrupt(llama("cpu", 1), tmp_path, "100KB", 2)
    with pytest.raises(kgen.KgenError, match="model.safetensors.index.json"):
        load(tmp_path, device="cpu", format="w8a16")
    llama("cpu", 1).save_pretrained(tmp_path, max_shard_size="100KB")
    assert torch.equal(logits(load(tmp_path, device="cpu", format="w8a16")), logits(quantized(1)))


def test_a_quantized_model_is_still_of_its_class_and_is_freed_at_once():
    model = quantized(0)
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert len(model(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states) == 3
    gc.disable()
    try:
        watched = weakref.ref(model)
        del model
        assert watched() is None
    finally:
        gc.enable()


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


def test_a_pickle_from_an_older_transformers_gains_the_attributes_that_it_lacks():
    model = quantized(0)
    expected = logits(model)
    del model.model.layers[0].self_attn.scaling
    with patch("kgen.models.fusion.transformers_version", return_value="5.0.0"):
        stored = pickle.dumps(model)
    assert torch.equal(logits(pickle.loads(stored)), expected)
