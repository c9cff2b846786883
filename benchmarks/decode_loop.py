"""The model and the timed loop of decode_model.py, which are the same for every library."""

from __future__ import annotations

import copy
import gc
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache
from transformers.models.llama import modeling_llama as llama

GIB = 1 << 30


def llama_config(tiny: bool) -> LlamaConfig:
    hidden, inner, layers, heads, vocabulary = (
        (128, 256, 2, 4, 512) if tiny else (4096, 14336, 32, 32, 128256)
    )
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        tie_word_embeddings=False,
        attn_implementation="sdpa",
    )


@torch.no_grad()
def random_model(config: LlamaConfig, convert: Callable[[nn.Module], None], device: str) -> LlamaForCausalLM:
    """One decoder layer is converted, and copied for the rest. The embedding and the head stay in bf16."""
    gc.collect()
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16().eval().requires_grad_(False)
    del model.model.layers[1:]
    model.to_empty(device=device)
    model.model.rotary_emb = llama.LlamaRotaryEmbedding(config).to(device)
    for parameter in model.parameters():
        parameter.normal_(std=0.02) if parameter.dim() == 2 else parameter.fill_(1)
    first = model.model.layers[0]
    convert(first)
    for index in range(1, config.num_hidden_layers):
        model.model.layers.append(copy.deepcopy(first, {id(model.config): model.config}))
        model.model.layers[index].self_attn.layer_idx = index
    return model


class Decoder:
    """Greedy decoding whose whole state is on the device, so that a replayed graph moves on by itself."""

    def __init__(self, model: LlamaForCausalLM, batch: int, context: int, steps: int) -> None:
        config, device = model.config, model.device
        length = -(-(context + steps) // 64) * 64
        self.model, self.context = model, context
        self.cache = StaticCache(config, max_cache_len=length)
        shape = batch, config.num_key_value_heads, context, config.head_dim
        prompt = torch.randn(shape, dtype=torch.bfloat16, device=device)  # stands for a prefill
        for index in range(config.num_hidden_layers):
            self.cache.update(prompt, prompt, index)
        self.slots = torch.arange(length, device=device).view(1, 1, 1, length)
        self.position = torch.zeros((1, 1), dtype=torch.long, device=device)
        self.first = torch.randint(config.vocab_size, (batch, 1), device=device)
        self.token = self.first.clone()
        self.rewind()

    def rewind(self) -> None:
        self.token.copy_(self.first)
        self.position.fill_(self.context)
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.context)

    def step(self) -> torch.Tensor:
        mask = torch.zeros_like(self.slots, dtype=torch.bfloat16)
        mask.masked_fill_(self.slots > self.position, -torch.inf)
        logits = self.model(
            self.token, attention_mask=mask, position_ids=self.position, past_key_values=self.cache
        ).logits
        self.token.copy_(logits.argmax(-1))
        self.position.add_(1)
        return logits


def graphed(decoder: Decoder) -> Callable[[], object]:
    """A graph of one step, once its replay has given what the eager step gives."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = decoder.step().float()
        decoder.rewind()
    with torch.cuda.graph(graph, stream=stream):
        logits = decoder.step()
    graph.replay()
    error = (logits.float() - expected).norm() / expected.norm()
    if not error < 0.25:  # loose, since some libraries' sums differ from run to run
        raise ArithmeticError(f"the graph's logits differ from eager ones by {error:.3g}")
    return graph.replay


@torch.no_grad()
def decode(model: LlamaForCausalLM, batch: int, context: int, steps: int) -> dict[str, float]:
    on_gpu = model.device.type == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    held = 0
    if on_gpu:
        torch._C._cuda_clearCublasWorkspaces()  # each earlier run's stream has left one
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    decoder = Decoder(model, batch, context, steps)
    step = graphed(decoder) if on_gpu else decoder.step
    seconds = []
    for _ in range(3):
        decoder.rewind()
        wait()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        seconds.append((time.perf_counter() - began) / steps)
    median = statistics.median(seconds)
    return {
        "tokens_per_s": batch / median,
        "step_ms": median * 1e3,
        "model_gib": held / GIB,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else 0,
    }
