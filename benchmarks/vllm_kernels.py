"""vLLM's kernels, imported on first use so that the other peers run without it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from suite import GROUP

Quantizer = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]  # gives the values, and then the scales


def has_vllm() -> bool:
    return find_spec("vllm") is not None


def vllm_module(name: str) -> ModuleType:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for the rows
    return import_module(f"vllm.{name}")


def fp8_block_quantizer(tma_aligned: bool) -> Quantizer:
    """One scale for each 128 values, stored by columns. DeepGEMM wants those aligned, and CUTLASS not."""
    return partial(
        vllm_module("model_executor.layers.quantization.utils.fp8_utils").per_token_group_quant_fp8,
        group_size=GROUP,
        column_major_scales=True,
        tma_aligned_scales=tma_aligned,
        use_ue8m0=False,
    )
