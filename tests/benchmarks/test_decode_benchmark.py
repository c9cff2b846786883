"""The model benchmark's loop must be true decoding."""

from pathlib import Path

import pytest
import torch

from tests.layers import relative_error
from tests.models.tiny import HERE, products


@pytest.fixture
def decoding(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import decode_layers
    import decode_loop

    model = decode_loop.random_model(decode_loop.llama_config(tiny=True), decode_layers.w4a16, HERE)
    return decode_loop, model


@torch.no_grad()
def test_its_steps_give_what_transformers_gives_for_the_same_tokens(decoding):
    loop, model = decoding
    for layer in model.model.layers:  # sharpen attention, so that positions matter
        layer.input_layernorm.weight.fill_(6)
    decoder, tokens, steps = loop.Decoder(model, batch=2, context=0, steps=4), [], []
    with products() as spy:
        for _ in range(4):
            tokens.append(decoder.token.clone())
            steps.append(decoder.step())
    assert spy.call_count == 4 * 8
    assert relative_error(torch.cat(steps, 1), model(torch.cat(tokens, 1)).logits) < 0.03
