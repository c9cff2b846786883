"""The backend on vLLM's own layers and loader, with no engine."""

import importlib.util
import json
import re
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import kgen
from kgen.errors import ArgumentError, DependencyError
from tests.checkpoints.files import NAMES, SAMPLES, opened
from tests.layers import normal
from tests.sandbox import ROOT, python

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import offloader
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.model_loader import reload
from vllm.model_executor.models.utils import AutoWeightsLoader

from kgen.integrations.vllm import offload
from kgen.integrations.vllm.config import KgenConfig
from tests.integrations.engine import environment, register_in_this_process
from tests.integrations.written import CONFIGS, awq, write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("model"), "llama", awq)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment(folder).items():
            patch.setenv(name, value)
        register_in_this_process(folder)
        yield folder


def engine_config(folder, **arguments):
    usual = {"quantization": "kgen", "skip_tokenizer_init": True, "enforce_eager": True}
    return EngineArgs(str(folder), **usual | arguments).create_engine_config()


@pytest.fixture(scope="module")
def config(folder):
    return engine_config(folder)


@pytest.fixture
def model_of(config, tmp_path):
    """A model of one layer, for a file of these tensors."""

    def build(tensors, settings, kind, *sizes, name="layer", bias=False):
        save_file({key: each.contiguous() for key, each in tensors.items()}, tmp_path / "model.safetensors")
        model = torch.nn.Module()
        model.quant_config = KgenConfig(settings)
        model.quant_config.maybe_update_config(str(tmp_path))
        with set_current_vllm_config(config):
            layer = kind(*sizes, bias, quant_config=model.quant_config, prefix=name, disable_tp=True)
        model.add_module(name, layer)
        reload.record_metadata_for_reloading(model)
        return model, layer

    return build


def finish(layer):
    layer.quant_method.process_weights_after_loading(layer)


def gate_and_up(seed):
    """The stored tensors, and the two matrices' values."""
    made = {name: awq(name, 64, 128, seed + index) for index, name in enumerate(("gate_proj", "up_proj"))}
    stored = {f"{name}.{leaf}": each for name, (own, _) in made.items() for leaf, each in own.items()}
    return stored, torch.cat([values for _, values in made.values()])


def feed(layer, stored):
    for key, tensor in stored.items():
        name, leaf = key.split(".")
        slot = getattr(layer, leaf)
        slot.weight_loader(slot, tensor, int(name == "up_proj"))


@pytest.fixture
def joined(model_of):
    stored, _ = gate_and_up(0)
    return model_of(stored, CONFIGS[awq], MergedColumnParallelLinear, 128, [64, 64], name="gate_up_proj")


# Microsoft's BitNet layout comes with no config.json, and so is no model for vLLM.
@pytest.mark.parametrize("name", [name for name in [*NAMES, *SAMPLES] if not name.startswith("bitnet_gpu")])
def test_every_format_gives_what_from_checkpoint_does(fixtures, model_of, name):
    file = opened(fixtures, name)
    stored = {f"layer.{leaf}": each for leaf, each in file.tensors.items()}
    (n, k), bias = file.weight.shape, file.tensors.get("bias")
    if name.startswith("auto_round"):  # whose config goes by the layer's name
        file.config = json.loads(re.sub(r"model\.layers\.0[\w.]*", "layer", json.dumps(file.config)))
    model, layer = model_of(stored, file.config, ReplicatedLinear, k, n, bias=bias is not None)
    AutoWeightsLoader(model).load_weights(stored.items())
    finish(layer)
    x = normal(3, k, dtype=torch.bfloat16)
    w = kgen.from_checkpoint(file.tensors, file.config, name="layer", shape=(n, k))
    with torch.no_grad():
        assert torch.equal(layer(x)[0], kgen.linear(x, w, bias))


def test_a_layer_is_packed_as_soon_as_it_is_whole_and_keeps_no_stored_tensor(joined):
    (_, layer), (stored, values) = joined, gate_and_up(0)
    feed(layer, stored)
    alive = [weakref.ref(each) for each in stored.values()]
    del stored
    assert not any(each() is not None for each in alive)
    (w,) = layer.matrices
    assert torch.equal(w.dequantize(), values)


def test_a_reloaded_layer_changes_in_place_as_soon_as_it_is_whole(joined):
    (model, layer), (stored, values) = joined, gate_and_up(5)
    feed(layer, gate_and_up(0)[0])
    finish(layer)
    (w,), parameters = layer.matrices, dict(layer.named_parameters())
    reload.initialize_layerwise_reload(model)
    feed(layer, stored)
    assert layer.matrices == [w] and torch.equal(w.dequantize(), values)
    assert all(each is parameters[name] for name, each in layer.named_parameters())
    assert layer.kgen_0_codes.data_ptr() == w.tensors["codes"].data_ptr()


def test_a_missing_projection_is_named(joined):
    (_, layer), (stored, _) = joined, gate_and_up(0)
    feed(layer, {key: each for key, each in stored.items() if key.startswith("gate")})
    with pytest.raises(ArgumentError, match="layer gate_up_proj: the files must hold up_proj"):
        finish(layer)


@pytest.mark.parametrize(("spent", "moves"), [(0, True), (100, False)])
def test_offloading_follows_vllms_choice_and_allowance(joined, monkeypatch, spent, moves):
    """Only a GPU has views of host memory, so the host's copy stands for its view."""
    (_, layer), (stored, values), views = joined, gate_and_up(0), []
    allowance = SimpleNamespace(cpu_offload_bytes=spent, cpu_offload_max_bytes=100, pin_memory=False)
    monkeypatch.setattr(offloader.base, "_instance", allowance)
    monkeypatch.setattr(offload, "get_accelerator_view_from_cpu_tensor", lambda t: views.append(t) or t)
    layer.qweight._vllm_is_uva_offloaded = True
    feed(layer, stored)
    (w,) = layer.matrices
    assert torch.equal(w.dequantize(), values)
    assert [each.data_ptr() for each in views] == [each.data_ptr() for each in w.tensors.values()] * moves
    assert allowance.cpu_offload_bytes == spent + sum(each.nbytes for each in views)


def test_a_bias_that_the_format_scales_is_refused(fixtures, model_of):
    file = opened(fixtures, "bitnet_autobitlinear")
    stored = {f"layer.{leaf}": each for leaf, each in file.tensors.items()}
    model, _ = model_of(stored, file.config, ReplicatedLinear, 384, 96, bias=True)
    with pytest.raises(ArgumentError, match="does not support a bias that must be multiplied"):
        AutoWeightsLoader(model).load_weights(stored.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offload_group_size": 2}, "does not support --offload-group-size"),
        ({"load_format": "sharded_state"}, "does not support --load-format sharded_state"),
        ({"additional_config": {"kgen": {"fused": False}}}, "kgen.fused = False is not supported"),
        ({"additional_config": {"kgen": {"format": "nf4"}}}, "the model is quantized already"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(folder, arguments, message):
    config = engine_config(folder, **arguments)
    with set_current_vllm_config(config), pytest.raises(ArgumentError, match=message):
        ReplicatedLinear(8, 8, quant_config=config.quant_config, disable_tp=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitnet", "use_rms_norm": True}, "no place for a norm"),
        ({"quant_method": "kgen", "version": 2}, "version = 2 is not supported"),
        ({"quant_method": "hqq"}, "quant_method = 'hqq' is not supported"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_before_loading(folder, tmp_path, settings, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=message):
        engine_config(tmp_path)


def test_other_interfaces_give_one_error_and_leave_vllms_methods_working(folder, monkeypatch):
    monkeypatch.setattr(FusedMoEMethodBase, "apply", lambda self, layer, x, scale: x)
    with pytest.raises(DependencyError, match=r"written for vLLM .* differ: .* also takes scale"):
        engine_config(folder)
    assert "awq" in engine_config(folder, quantization=None).quant_config.get_name()


def test_the_entry_point_loads_no_more_than_the_name(folder):
    script = """
import sys, kgen, kgen.integrations.vllm
assert "vllm" not in sys.modules
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "kgen" in QUANTIZATION_METHODS and "kgen.weight" not in sys.modules
"""
    python("-c", script, PYTHONPATH=environment(folder).get("PYTHONPATH"), cwd=ROOT)


def test_the_example_plugin_points_to_the_backend(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/vllm_plugin")
    monkeypatch.delitem(quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG, "kgen", raising=False)
    importlib.import_module("kgen_vllm").register()
    assert quantization.get_quantization_config("kgen") is KgenConfig
