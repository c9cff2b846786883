"""Time FLUX.1's two kinds of block in diffusers, with random weights, on 4,096 image tokens and 512 of text.

Prints CSV rows of format, mode, block and microseconds, and the error of the block's change to its input.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from timing import Call, microseconds

from kgen.integrations.diffusers import KgenConfig

FLOATS = "bf16"
IMAGE_TOKENS, TEXT_TOKENS = 4096, 512
KINDS = {"double": "transformer_blocks.0", "single": "single_transformer_blocks.0"}
_SKIPPED = ["*embed*", "norm*"]


def save_floats(folder: str) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):  # the class's defaults are FLUX.1's sizes
        FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16().save_pretrained(folder)


def model_in(format: str, folder: str) -> Any:
    config = None if format == FLOATS else KgenConfig(format, skip=_SKIPPED)
    return FluxTransformer2DModel.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=config, device_map="cuda"
    )


@torch.no_grad()
def block_inputs(model: Any) -> dict[str, Any]:
    """Both kinds take the same arguments."""
    config, given = model.config, {}
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    first = model.get_submodule(KINDS["double"])
    with first.register_forward_pre_hook(lambda _, __, kwargs: given.update(kwargs), with_kwargs=True):
        model(
            hidden_states=normal(1, IMAGE_TOKENS, config.in_channels),
            encoder_hidden_states=normal(1, TEXT_TOKENS, config.joint_attention_dim),
            pooled_projections=normal(1, config.pooled_projection_dim),
            timestep=normal(1),
            img_ids=normal(IMAGE_TOKENS, 3),
            txt_ids=normal(TEXT_TOKENS, 3),
        )
    return given


def calls(model: Any, inputs: dict[str, Any]) -> Iterator[tuple[str, str, Call]]:
    for kind, name in KINDS.items():
        block = model.get_submodule(name)
        for mode, forward in ("eager", block), ("compiled", torch.compile(block, fullgraph=True)):
            yield mode, kind, torch.no_grad()(partial(forward, **inputs))


def change(call: Call, inputs: dict[str, Any]) -> torch.Tensor:
    _, image = call()
    return image.float() - inputs["hidden_states"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=["w4a4", "fp8"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_floats(folder)
        models = {format: model_in(format, folder) for format in (FLOATS, *args.schemes)}
    inputs, exact, rows = block_inputs(models[FLOATS]), {}, []
    for format, model in models.items():
        for mode, kind, call in calls(model, inputs):
            found = change(call, inputs)
            wanted = exact.setdefault(kind, found)
            rows.append((format, mode, kind, call, (found - wanted).norm() / wanted.norm()))
    for *names, call, error in rows:
        print(*names, f"{microseconds([call] * 2):.0f}", f"{error:.3f}", sep=",", flush=True)


if __name__ == "__main__":
    main()
