"""Small transformers models, and a count of kgen's products."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import kgen
from kgen.runtime.binding import Binding

transformers = pytest.importorskip("transformers")

HERE = "cuda" if torch.cuda.is_available() else "cpu"  # the kernels, or else the quick reference
TOKENS = torch.tensor([[5, 9, 2, 77, 31], [1, 1, 60, 4, 8]])


def llama(device=HERE, seed=0, **settings):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 96}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes | settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(device)


def load(path, **options):
    return kgen.from_pretrained(path, progress=False, **options)


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits


@contextmanager
def products():
    with patch.object(Binding, "linear", autospec=True, side_effect=Binding.linear) as spy:
        yield spy
