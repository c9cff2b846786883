"""Each scheme, and each writer whose experts lie in a way of their own, in real vLLM engines."""

import pytest
import torch

import kgen
from kgen.formats.spelling import parse_format
from tests.integrations.test_vllm import ON_GPU, served  # which skips these too where vLLM is absent
from tests.integrations.written import (
    assert_scores,
    float_model,
    gpt_oss,
    modelopt_fp8,
    modelopt_nvfp4,
    w4afp8,
    write,
)

FP8_TOKENS = 0.15  # the error that rounding the tokens to e4m3 may add to a score
SCHEMES = {
    "w4a8:group_size=128": 0.06,
    "w2a8:group_size=64,symmetric=false": 0.06,
    "w4afp8": FP8_TOKENS,
    "mxfp4:activations=fp8": FP8_TOKENS,
    **dict.fromkeys(["fp8a16", "mxfp8", "w1a16", "w5a16", "w6a16", "w7a16"], 0.03),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_serves_dense_layers_gates_and_experts(tmp_path, scheme):
    model = kgen.quantize_model(float_model("qwen2_moe"), parse_format(scheme), skip="*gate", progress=False)
    model.save_pretrained(tmp_path)
    compiled = ON_GPU or scheme == "w4afp8"  # on a CPU that takes minutes
    assert_scores(served(tmp_path, compiled=compiled)["scores"], model, SCHEMES[scheme])


@pytest.mark.parametrize(
    ("writer", "tolerance"), [(modelopt_fp8, FP8_TOKENS), (modelopt_nvfp4, 0.03), (w4afp8, FP8_TOKENS)]
)
def test_experts_with_scales_of_their_own(tmp_path, writer, tolerance):
    model = write(tmp_path, "qwen3_moe", writer)
    assert_scores(served(tmp_path, compiled=ON_GPU)["scores"], model, tolerance)


def test_gpt_oss_from_its_own_files_over_dummy_weights(tmp_path):
    model = write(tmp_path, "gpt_oss", gpt_oss)
    answer = served(tmp_path, compiled=True, load_format="dummy", after_reload=str(tmp_path))
    assert_scores(answer["after_reload"], model)


@pytest.mark.parametrize("source", ["files", "saved", "floats"])
def test_gpt_oss(tmp_path, source):
    if source == "floats":
        (model := float_model("gpt_oss")).save_pretrained(tmp_path)
        kgen.quantize_model(model, "w8a16", progress=False)
    else:
        model = write(tmp_path, "gpt_oss", gpt_oss)
    if source == "saved":
        kgen.from_pretrained(tmp_path, device="cpu").save_pretrained(tmp_path := tmp_path / "saved")
    answer = served(tmp_path, compiled=ON_GPU, storage=True)
    assert_scores(answer["scores"], model)
    assert answer["storage"][0][0] > 2 * 4 * 3 * 512 * 256 // 2  # the experts' codes, at four bits or more


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize("by_expert", [False, True])
def test_gpt_oss_on_two_ranks_adds_each_bias_once(tmp_path, by_expert):
    model = write(tmp_path, "gpt_oss", gpt_oss)
    assert_scores(served(tmp_path, tensor_parallel_size=2, enable_expert_parallel=by_expert)["scores"], model)
