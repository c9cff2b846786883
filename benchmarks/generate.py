"""Tokens a second of transformers' own `generate` at batch 1, on a random-weight Llama-3-8B.

Prints CSV rows of format, mode and tokens a second. The time includes the prompt's prefill.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from decode_loop import llama_config
from transformers import AutoModelForCausalLM, PreTrainedModel

import kgen

FLOATS = "bf16"
MODES = {"eager": {}, "compiled": {"cache_implementation": "static"}}  # with that cache, generate compiles
PROMPT_TOKENS = 128

Generate = Callable[[], torch.Tensor]


def model_in(format: str, tiny: bool = False) -> PreTrainedModel:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(llama_config(tiny), dtype=torch.bfloat16).eval()
    return model if format == FLOATS else kgen.quantize_model(model, format, progress=False)


def warmed(model: PreTrainedModel, mode: str, tokens: int) -> Generate:
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), device=model.device)
    greedy = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None}
    generate = partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), **greedy, **MODES[mode]
    )
    generate()
    return generate


def tokens_a_second(generate: Generate, repeats: int) -> float:
    rates = []
    for _ in range(repeats):
        began = time.perf_counter()
        (tokens,) = generate().tolist()
        rates.append((len(tokens) - PROMPT_TOKENS) / (time.perf_counter() - began))
    return statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=[FLOATS, "w4a16"], help="schemes, or bf16")
    parser.add_argument("--tokens", type=int, default=128, help="to generate")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the script, on a CPU too")
    args = parser.parse_args()
    for format in args.formats:
        model = model_in(format, args.tiny)
        for mode in MODES:
            rate = tokens_a_second(warmed(model, mode, args.tokens), args.repeats)
            print(format, mode, f"{rate:.1f}", sep=",", flush=True)


if __name__ == "__main__":
    main()
