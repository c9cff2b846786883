"""Print the table of docs/schemes.md, from run.py's rows for kgen and cublas_bf16 on the `overview` set."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import product

import torch
from score import Times, read_times
from suite import LLAMA_8B, OVERVIEW_SCHEMES, OVERVIEW_TOKENS, Case, format_of
from verdict import required, total_from_floats

import kgen


def bits_and_error(scheme: str) -> tuple[float, float]:
    """What a weight takes in memory, and a product's relative error, for normal weights and tokens."""
    floats, x = torch.randn(2, 128, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    w, exact = kgen.quantize(floats, format_of(scheme)), x.float() @ floats.float().T
    by_row = (tensor for name, tensor in w.tensors.items() if name in ("codes", "groups", "scales"))
    error = (kgen.linear(x, w, out_dtype=torch.float32) - exact).norm() / exact.norm()
    return 8 * sum(tensor.nbytes for tensor in by_row) / floats.numel(), error.item()


def speed(times: Times, scheme: str, m: int) -> float:
    """Over bf16, for the four layers together. That needs timing under only one scheme's name."""
    cases = [Case("llama", scheme, m, n, k) for n, k in LLAMA_8B]
    plain = (required(times[c._replace(scheme="w4a16")].get("cublas-bf16"), "cublas-bf16", c) for c in cases)
    return sum(plain) / total_from_floats(times, cases)


def rows(times: Times) -> Iterator[str]:
    speeds = {point: speed(times, *point) for point in product(OVERVIEW_SCHEMES, OVERVIEW_TOKENS)}
    for scheme in OVERVIEW_SCHEMES:
        bits, error = bits_and_error(scheme)
        cells = (f"{speeds[scheme, m]:.1f}×" for m in OVERVIEW_TOKENS)
        yield f"| {scheme} | {bits:.2f} | {error:.1%} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print(*rows(read_times(sys.argv[1:])), sep="\n")
