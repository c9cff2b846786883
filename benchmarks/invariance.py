"""What batch invariance costs on Llama-3-8B's layers, from bf16 tokens.

Prints CSV rows of scheme, M, N, K, and microseconds without the mode and with it. Then, for each scheme and
band, the ratio's geometric mean and its worst case.
"""

from __future__ import annotations

import argparse
import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch
from peers import kgen_weight, normal
from suite import DECODING, LLAMA_8B, WEIGHT_BITS, Case
from timing import copies_needed, microseconds

import kgen

SCHEMES = "w4a16", "fp8", "mxfp4"
TOKENS = 1, 16, 64, 256, 4096


def timed(scheme: str, n: int, k: int, counts: list[int], samples: int) -> Iterator[tuple[Case, list[float]]]:
    cases = [Case("llama", scheme, m, n, k) for m in counts]
    first = kgen_weight(cases[0])
    weights = [copy.deepcopy(first) for _ in range(copies_needed(cases[0].weight_bytes))]
    for case in cases:
        x = normal(case.m, k)
        calls = (
            [partial(kgen.linear, x, w, batch_invariant=mode) for w in weights] for mode in (False, True)
        )
        yield case, [microseconds(each, samples) for each in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=SCHEMES, help=f"of {', '.join(WEIGHT_BITS)}")
    parser.add_argument("--m", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--samples", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.schemes) - set(WEIGHT_BITS):
        parser.error(f"the suite has no scheme {', '.join(sorted(unknown))}")
    ratios = defaultdict(list)
    for scheme, (n, k) in product(args.schemes, LLAMA_8B):
        for case, (usual, invariant) in timed(scheme, n, k, args.m, args.samples):
            print(*case[1:], f"{usual:.2f}", f"{invariant:.2f}", sep=",", flush=True)
            band = "decode" if case.m <= DECODING else "batch" if case.m <= 256 else "prefill"
            ratios[scheme, band].append(invariant / usual)
        torch.cuda.empty_cache()
    for (scheme, band), own in ratios.items():
        print(f"# {scheme}, {band}: {geometric_mean(own):.3f}, and at worst {max(own):.3f}")


if __name__ == "__main__":
    main()
