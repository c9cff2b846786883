"""What transformers keeps in float32 is not narrowed."""

import pytest
import torch

import kgen
from tests.layers import relative_error
from tests.models.tiny import TOKENS, load, transformers


def test_a_routers_bias_keeps_its_bits(tmp_path):
    config = transformers.DeepseekV3Config(
        **dict.fromkeys(["hidden_size", "moe_intermediate_size", "kv_lora_rank", "q_lora_rank"], 32),
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "n_group"], 1),
        vocab_size=96,
        n_routed_experts=8,
        first_k_dense_replace=0,
    )
    model, name = (
        transformers.DeepseekV3ForCausalLM(config),
        "model.layers.0.mlp.gate.e_score_correction_bias",
    )
    bias = model.get_buffer(name).copy_(4 + torch.arange(8) / 1000)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, format="w8a16", device="cpu")
    loaded.save_pretrained(tmp_path / "again")
    theirs = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    for each in (loaded, load(tmp_path / "again", device="cpu")):
        assert torch.equal(each.get_buffer(name), bias)
        assert all(p.dtype == theirs[key].dtype for key, p in each.named_parameters())


@pytest.mark.parametrize("how", ["on loading", "in memory", "in the checkpoint"])
@torch.no_grad()
def test_t5s_output_projection_does_not_overflow_float16(how, tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(d_model=64, d_ff=128, d_kv=32, num_heads=2, num_layers=1, vocab_size=96)
    model = transformers.T5ForConditionalGeneration(config).eval()
    for name, parameter in model.named_parameters():
        parameter *= 1e5 if name.endswith("wo.weight") else 1
    model.save_pretrained(tmp_path)
    if how == "on loading":
        ours = load(tmp_path, format="w8a16", dtype=torch.float16, device="cpu")
    elif how == "in memory":
        ours = kgen.quantize_model(type(model).from_pretrained(tmp_path, dtype=torch.float16), "w8a16")
    else:  # in bfloat16, wo is quantized like any other layer
        load(tmp_path, format="w8a16", device="cpu").save_pretrained(tmp_path / "quantized")
        ours = load(tmp_path / "quantized", dtype=torch.float16, device="cpu")
    got, expected = (each(input_ids=TOKENS, decoder_input_ids=TOKENS).logits for each in (ours, model))
    assert relative_error(got, expected) < 0.05


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_parameter_has_the_dtype_that_transformers_gives_it(dtype, tmp_path):
    model = transformers.RwkvForCausalLM(
        transformers.RwkvConfig(hidden_size=32, num_hidden_layers=2, vocab_size=96)
    )
    model.save_pretrained(tmp_path)
    theirs = type(model).from_pretrained(tmp_path, dtype=dtype).state_dict()
    for name, parameter in load(tmp_path, format="w8a16", dtype=dtype, device="cpu").named_parameters():
        assert parameter.dtype == theirs[name].dtype and torch.equal(parameter, theirs[name]), name
