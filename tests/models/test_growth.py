"""Loading does work in proportion to the layers."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.tiny import llama, load


def counted_load(folder, **options):
    """The calls of built-in functions, and the files that tensors came from, once for each opening."""
    calls, opened = 0, set()

    def count(frame, event, function):
        nonlocal calls
        if event == "c_call":
            calls += 1
            if function.__name__ == "get_tensor":
                opened.add(function.__self__)

    sys.setprofile(count)
    try:
        load(folder, device="cpu", **options)
    finally:
        sys.setprofile(None)
    return calls, len(opened)


def to_fp8(folder):
    """With a list of every float module, as Qwen's configs have."""
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    floats = [key.removesuffix(".weight") for key in tensors if "_proj" not in key]
    for key in [key for key in tensors if "_proj" in key]:
        tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale": torch.ones(1)}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    config["quantization_config"] = {"quant_method": "fp8", "modules_to_not_convert": floats}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("format", ["w8a16", None])
def test_each_further_layer_costs_the_same(format, tmp_path):
    counts = []
    for index, layers in enumerate([1, 4, 12, 20]):  # the first only warms caches
        folder = tmp_path / str(index)
        llama("cpu", num_hidden_layers=layers, hidden_size=32, intermediate_size=32).save_pretrained(folder)
        if format is None:
            to_fp8(folder)
        counts.append(counted_load(folder, format=format))
    (few, more, most), openings = zip(*counts[1:])
    assert most - more < 1.02 * (more - few)
    assert openings == (1, 1, 1)
