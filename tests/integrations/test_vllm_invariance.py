"""The backend under VLLM_BATCH_INVARIANT. Like test_vllm.py, whose engines it uses, it skips without vLLM."""

import json

import pytest

from tests.integrations.test_vllm import ON_GPU, served
from tests.integrations.written import float_model, gptq, write

INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "format"), [("llama", "w4a16"), ("llama", "fp8"), ("qwen3_moe", "w4a16")]
)
def test_a_prompt_scores_the_same_alone_and_among_63_others(tmp_path, model_type, format):
    """Its layers are long enough for kernels to share out K."""
    float_model(model_type, hidden_size=2048, intermediate_size=2560).save_pretrained(tmp_path)
    options = {"additional_config": {"kgen": {"format": format}}, "max_num_seqs": 64}
    alone, crowded = served(tmp_path, INVARIANT, compiled=True, among_others=63, **options)["among_others"]
    assert alone == crowded and len(set(alone[1])) > 8


@pytest.mark.skipif(ON_GPU, reason="the mock driver stands in for a GPU")
def test_start_up_and_serving_use_invariant_kernels_alone(tmp_path):
    """The engine forbids compiling once it has started."""
    write(tmp_path, "llama", gptq)
    assert served(tmp_path, INVARIANT | {"KGEN_RECORD": str(tmp_path / "needs")}, on_mock_driver=True)[
        "launches"
    ]
    needs = map(json.loads, (tmp_path / "needs").read_text().splitlines())
    assert {need.get("batch_invariant") for need in needs if "kernel" not in need} == {True}
