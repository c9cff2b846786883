"""A pretrained model's perplexity on a text, as it is and after kgen.quantize_model in each scheme."""

from __future__ import annotations

import argparse
import copy
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kgen
from kgen.formats.registry import SCHEMES

FORMATS = [*map(kgen.Format, SCHEMES), kgen.Format("w4a16", group_size=32)]


@torch.inference_mode()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    """Each window starts afresh. The head is applied in float32, which is also far quicker on a CPU."""
    head = model.get_output_embeddings().weight.float()
    states = model.base_model(windows, use_cache=False).last_hidden_state
    losses = [
        torch.nn.functional.cross_entropy(state[:-1].float() @ head.T, tokens[1:])
        for state, tokens in zip(states, windows)
    ]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    text = " ".join(options.text.read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    count = options.windows * options.length
    if len(tokens) < count:
        parser.error(f"the text must have at least {count} tokens; got {len(tokens)}")
    windows = tokens[:count].view(options.windows, -1).to(options.device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(options.device)

    print("| Format | Perplexity |\n|---|---|")
    print(f"| unquantized, float32 | {perplexity(copy.deepcopy(model).float(), windows):,.2f} |", flush=True)
    for format in FORMATS:
        quantized = kgen.quantize_model(copy.deepcopy(model), format, progress=False)
        print(f"| {format} | {perplexity(quantized, windows):,.2f} |", flush=True)


if __name__ == "__main__":
    main()
