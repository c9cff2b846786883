"""LoRA adapters on kgen's layers."""

import pytest
import torch

import kgen
from tests.integrations.documented import lines_under
from tests.layers import relative_error
from tests.models.architectures import tiny
from tests.models.tiny import HERE, TOKENS, llama, load, logits
from tests.sandbox import python

peft = pytest.importorskip("peft")

EVERY_LAYER = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]


def adapted(folder, model, targets=EVERY_LAYER, alpha=6, **settings):
    """Saves the model and an adapter for it, and gives their logits together."""
    model.save_pretrained(folder / "floats")
    config = peft.LoraConfig(
        r=4, lora_alpha=alpha, target_modules=targets, init_lora_weights=False, **settings
    )
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder / "adapter")
    return logits(model)


def test_the_documented_lines_run(tmp_path):
    expected, names = adapted(tmp_path, llama()), {}
    code = lines_under("peft", llama=tmp_path / "floats", adapter=tmp_path / "adapter")
    exec(code.replace("w4a16", "w8a16"), names)
    assert relative_error(logits(names["model"]), expected) < 0.03


def test_peft_is_joined_when_the_program_imports_it_and_no_sooner():
    script = """
import importlib.util, sys, kgen, torch
model = kgen.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), "w8a8", progress=False)
import kgen.integrations.transformers
assert importlib.util.find_spec("peft") and "peft" not in sys.modules
import peft
print(type(peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])).model[0]).__module__)
"""
    assert python("-c", script) == "kgen.integrations.peft\n"


@pytest.mark.parametrize("targets", [EVERY_LAYER, ["v_proj", "up_proj"], ["down_proj"]], ids=" ".join)
@pytest.mark.filterwarnings("error:Unsupported layer")
def test_an_adapter_gives_its_logits_until_it_is_turned_off(targets, tmp_path):
    alpha = 18 if len(targets) == 1 else 6  # so that one layer's adapter shows too
    expected = adapted(tmp_path, llama(attention_bias=True), targets, alpha)
    model, other = (load(tmp_path / "floats", format="w8a16") for _ in range(2))
    plain = logits(model)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    other.load_adapter(tmp_path / "adapter")
    assert relative_error(plain, expected) > 0.1
    assert relative_error(logits(model), expected) < 0.03 and relative_error(logits(other), expected) < 0.03
    with model.disable_adapter():
        assert relative_error(logits(model), plain) < 0.01
    assert torch.equal(logits(model.unload()), plain)


def test_transformers_loads_an_adapters_folder_onto_its_quantized_base(tmp_path):
    from transformers import AutoModelForCausalLM

    from kgen.integrations.transformers import KgenConfig

    base = llama("cpu")
    base.name_or_path = str(tmp_path / "floats")
    expected = adapted(tmp_path, base)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "adapter", quantization_config=KgenConfig("w8a16")
    )
    assert isinstance(model.model.layers[0].mlp.up_proj.base_layer, kgen.Linear)
    assert relative_error(logits(model), expected) < 0.03


def test_training_and_merging_are_refused():
    model = kgen.quantize_model(llama(), "w8a16", progress=False)
    model, tokens = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), TOKENS.to(HERE)
    with pytest.raises(kgen.KgenError, match="no gradient"):
        model(tokens, labels=tokens).loss.backward()
    with pytest.raises(kgen.KgenError, match="cannot be merged"):
        model.merge_and_unload()


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_an_adapter_that_needs_the_float_weight_is_refused(settings):
    model = kgen.quantize_model(llama("cpu"), "w8a16", progress=False)
    with pytest.raises(kgen.KgenError, match=next(iter(settings))):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **settings))


def test_an_adapter_of_experts_is_refused_unless_they_are_floats(tmp_path):
    model = tiny("qwen3_moe").bfloat16()
    expected = adapted(tmp_path, model, ["q_proj"], target_parameters=["mlp.experts.down_proj"])

    def with_adapter(**options):
        model = load(tmp_path / "floats", format="w8a16", device="cpu", **options)
        return peft.PeftModel.from_pretrained(model, tmp_path / "adapter", torch_device="cpu")

    assert relative_error(logits(with_adapter(skip="experts")), expected) < 0.1
    with pytest.raises(kgen.KgenError, match="changes mlp.experts.down_proj"):
        with_adapter()
