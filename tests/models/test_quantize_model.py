"""quantize_model, and the launches that sibling layers share."""

import copy
import pickle

import pytest
import torch
from torch import nn

import kgen
from tests.layers import normal, relative_error
from tests.models.tiny import HERE, TOKENS, llama, logits, products, transformers


def quantized(scheme="w8a16", fuse=True, **settings):
    return kgen.quantize_model(llama(**settings), scheme, fuse=fuse, progress=False)


def kgen_layers(model):
    return {name for name, module in model.named_modules() if isinstance(module, kgen.Linear)}


def count_products(model):
    with products() as spy:
        logits(model)
    return spy.call_count


def test_all_but_the_head_is_swapped_under_a_progress_bar(capsys):
    model = llama(attention_bias=True)
    expected = logits(model)
    assert kgen.quantize_model(model, "w8a16", group_size=32) is model
    assert len(kgen_layers(model)) == 14 and type(model.lm_head) is nn.Linear
    assert model.model.layers[0].mlp.up_proj.weight.format == kgen.Format("w8a16", group_size=32)
    assert relative_error(logits(model), expected) < 0.02
    assert "14/14" in capsys.readouterr().err


def test_skip_takes_names_parents_and_globs():
    model = kgen.quantize_model(llama("cpu"), "w8a8", skip=["layers.0", "[qk]_proj", "mlp"], head=True)
    assert kgen_layers(model) == {"lm_head", *(f"model.layers.1.self_attn.{x}_proj" for x in "vo")}


def test_bad_arguments_are_named():
    with pytest.raises(kgen.KgenError, match="'proj', which matches none"):
        kgen.quantize_model(llama("cpu"), "w8a8", skip="proj")
    with pytest.raises(kgen.KgenError, match="must contain a torch.nn.Linear"):
        kgen.quantize_model(nn.Linear(8, 8), "w8a8")
    broken = nn.Sequential(nn.Linear(8, 8))
    nn.init.constant_(broken[0].weight, torch.nan)
    with pytest.raises(kgen.KgenError, match="layer 0: weight must be finite"):
        kgen.quantize_model(broken, "w8a8")


def test_a_layer_used_twice_stays_one_and_layers_with_their_own_ways_stay():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, shared, Doubling(8, 8), nn.MultiheadAttention(8, 2))
    kgen.quantize_model(model, "w8a8")
    assert model[0] is model[1] and kgen_layers(model) == {"0"}


SILENCERS = {
    "a forward hook": lambda layer: layer.register_forward_hook(lambda _, x, y: y * 0),
    "a forward pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, x: x[0] * 0),
    "a forward set on the instance": lambda layer: setattr(layer, "forward", lambda x: x.new_zeros(3, 256)),
}


@pytest.mark.parametrize("kind", SILENCERS)
def test_what_is_attached_to_a_layer_is_never_dropped(kind):
    model, up = llama("cpu"), "model.layers.1.mlp.up_proj"
    SILENCERS[kind](model.get_submodule(up))
    with pytest.raises(kgen.KgenError, match=f"layer {up}: it has {kind}.*skip="):
        kgen.quantize_model(model, "w8a8")
    assert not kgen_layers(model) and not hasattr(model.config, "quantization_config")

    model = kgen.quantize_model(llama("cpu"), "w8a8", skip="down_proj", fuse=False)
    SILENCERS[kind](model.get_submodule(up))
    kgen.quantize_model(model, "w8a8")  # which would join it to its sibling
    assert not model.get_submodule(up)(normal(3, 128)).any()


def test_a_layer_that_was_given_its_own_forward_back_is_swapped():
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].forward = model[0].forward
    assert kgen_layers(kgen.quantize_model(model, "w8a8")) == {"0"}


@torch.no_grad()
def test_transformers_goes_on_recording_outputs():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96}
    every_layer = {"attn_layer_period": 1, "attn_layer_offset": 0}
    every_layer |= {"expert_layer_period": 1, "expert_layer_offset": 0}
    torch.manual_seed(0)
    config = transformers.JambaConfig(num_experts=4, use_mamba_kernels=False, **sizes, **every_layer)
    jamba = transformers.JambaModel(config).bfloat16().eval()  # its router is a hooked nn.Linear
    for model, outputs in (llama("cpu"), "hidden_states"), (jamba, "router_logits"):
        asked = {f"output_{outputs}": True, "use_cache": False}
        expected = model(TOKENS, **asked)[outputs]
        kgen.quantize_model(model, "w8a16")
        assert relative_error(torch.stack(model(TOKENS, **asked)[outputs]), torch.stack(expected)) < 0.02


@pytest.mark.parametrize("scheme", ["w4a4", "w8a8", "w4a16"])
def test_siblings_share_a_launch_and_change_nothing(scheme):
    joined, apart = (quantized(scheme, fuse, attention_bias=True) for fuse in (True, False))
    assert (count_products(joined), count_products(apart)) == (8, 14)
    state, expected = joined.state_dict(), apart.state_dict()
    assert list(state) == list(expected) and all(torch.equal(state[key], expected[key]) for key in state)
    for name, module in apart.named_modules():  # fused gates and norms round otherwise, so take them out
        if name.endswith("norm"):
            joined.set_submodule(name, module)
        elif name.endswith("act_fn"):
            joined.get_submodule(name).register_forward_hook(lambda *_: None)
    assert count_products(joined) == 8 and relative_error(logits(joined), logits(apart)) < 0.01


def test_siblings_that_cannot_be_joined_stay_apart():
    assert count_products(quantized("fp8", device="cpu")) == 12  # k's 64 rows end inside a scale block


def test_copies_share_launches_of_their_own():
    model = quantized()
    expected = logits(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.load_state_dict(quantized(seed=1).state_dict())
    for other in copies:
        assert count_products(other) == 8 and torch.equal(logits(other), expected)
        other.load_state_dict(model.state_dict())
        assert torch.equal(logits(other), logits(model))


def test_joined_layers_load_in_place_together_or_singly():
    model, source = (quantized(attention_bias=True, seed=seed) for seed in (0, 1))
    attention, other = model.model.layers[0].self_attn, source.model.layers[0].self_attn
    whole, x = attention.q_proj._joined.whole.weight, normal(3, 128, device=HERE)
    q = attention.q_proj(x)
    attention.k_proj.load_state_dict(other.k_proj.state_dict())
    assert torch.equal(attention.k_proj(x), other.k_proj(x)) and torch.equal(attention.q_proj(x), q)
    with pytest.raises(kgen.KgenError, match="must have shape|rows"):
        attention.k_proj.load_state_dict(other.q_proj.state_dict())
    model.load_state_dict(source.state_dict())
    assert torch.equal(logits(model), logits(source)) and attention.q_proj._joined.whole.weight is whole


def gated(k, scheme="w8a8", **options):
    layers = nn.ModuleDict({name: nn.Linear(k, 16) for name in ("gate_proj", "up_proj")})
    return kgen.quantize_model(layers, scheme, progress=False, **options)


@pytest.mark.parametrize("part", ["", "up_proj"])
def test_joined_layers_refuse_another_k_and_change_nothing(part):
    model, x = gated(32), normal(3, 32)
    expected = model.up_proj(x)
    with pytest.raises(kgen.KgenError, match="must have (shape|K)"):
        model.get_submodule(part).load_state_dict(gated(64).get_submodule(part).state_dict(), assign=True)
    assert torch.equal(model.up_proj(x), expected)


def test_scales_that_joining_widened_load_into_layers_apart_by_assignment():
    joined, apart = (gated(128, "fp8", weight_scale="tensor", fuse=fuse) for fuse in (True, False))
    with pytest.raises(kgen.KgenError, match="gate_proj.weight: .*row.*assign=True"):
        apart.load_state_dict(joined.state_dict())
    apart.load_state_dict(joined.state_dict(), assign=True)
    assert torch.equal(apart.up_proj.weight.dequantize(), joined.up_proj.weight.dequantize())


def test_a_sibling_never_gives_another_inputs_output():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 16) for _ in range(3))

        def forward(self, x, memory):
            return torch.cat([self.q_proj(x).neg_(), self.q_proj(x), self.k_proj(memory), self.v_proj(x)])

    plain, x, memory = Attention(), normal(3, 32), normal(3, 32, seed=1)
    joined, apart = (kgen.quantize_model(copy.deepcopy(plain), "w8a8", fuse=fuse) for fuse in (True, False))
    assert torch.equal(joined(x, memory), apart(x, memory))
    joined.q_proj(x)
    assert torch.equal(joined.k_proj(x.neg_()), apart.k_proj(x))


def test_a_whole_model_compiles_to_one_graph_that_still_shares_launches():
    torch.compiler.reset()
    model = quantized(num_hidden_layers=1)
    expected = logits(model)
    model.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert relative_error(logits(model), expected) < 0.01
    with torch.compiler.set_stance("fail_on_recompile"):
        assert count_products(model) == 4
        assert relative_error(logits(model, TOKENS[:, :3].clone()), expected[:, :3]) < 0.01


def test_a_loss_cannot_be_differentiated():
    tokens = TOKENS.to(HERE)
    loss = quantized()(tokens, labels=tokens).loss
    with pytest.raises(kgen.KgenError, match="no gradient"):
        loss.backward()


@pytest.mark.gpu
def test_a_model_moves_to_the_gpu_as_it_is_quantized_and_back():
    model = kgen.quantize_model(llama("cpu", attention_bias=True), "w4a16", device="cuda", progress=False)
    on_gpu = logits(model)
    assert on_gpu.is_cuda and relative_error(on_gpu, logits(model.cpu())) < 0.02
