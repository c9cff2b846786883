"""Tokens a second and memory of a random-weight Llama-3-8B in transformers, decoding under a CUDA graph.

Each library runs in a process of its own, so that one's failure loses nothing of the others'. They import
side by side, and then use the GPU in turn. docs/models.md says what the variants are.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
import traceback

LIBRARIES = ("kgen", "bf16", "humming")
HUMMING_SHAPES = 6  # in decode_layers.SHAPES, which this process does not import
Row = dict[str, object]


def measure(library: str, options: argparse.Namespace) -> None:
    """Prints a line of JSON for each result."""
    import decode_layers
    import decode_loop
    import torch

    config = decode_loop.llama_config(options.tiny)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sys.stdin.readline()  # our turn
    for variant, convert in decode_layers.VARIANTS[library].items():
        try:
            model = decode_loop.random_model(config, convert, device)
            for batch in options.batch:
                row = {"library": library, "variant": variant, "batch": batch}
                row |= decode_loop.decode(model, batch, options.context, options.steps)
                print(json.dumps(row), flush=True)
        except Exception:
            print(f"{library} {variant} failed:\n{traceback.format_exc(limit=-4)}", file=sys.stderr)
        model = None


def warm(index: int, options: argparse.Namespace) -> None:
    import decode_layers

    batch, shape = divmod(index, HUMMING_SHAPES)
    decode_layers.warm_humming(shape, options.batch[batch])


def start(*arguments: str) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, *sys.argv[1:], *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(name: str, process: subprocess.Popen[str], seconds: float) -> list[Row]:
    try:
        output, _ = process.communicate("\n", timeout=max(seconds, 0.1))
    except subprocess.TimeoutExpired:
        print(f"{name} ran out of time", file=sys.stderr)
        process.kill()
        output, _ = process.communicate()
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"library"')]


def show(row: Row) -> None:
    print(
        "{library:8}{variant:6} batch {batch:<3}{tokens_per_s:9.1f} tokens/s {step_ms:7.3f} ms/step"
        "  model {model_gib:5.2f} GiB  peak {peak_gib:5.2f} GiB".format(**row),
        flush=True,
    )


def compare(rows: list[Row]) -> None:
    speeds = {(r["batch"], r["library"], r["variant"]): r["tokens_per_s"] for r in rows}
    for (batch, library, _), ours in speeds.items():
        if library == "kgen":
            ratios = [
                f"{ours / speed:.2f}x {rival} {variant}"
                for (size, rival, variant), speed in speeds.items()
                if size == batch and rival != "kgen"
            ]
            print(f"kgen, batch {batch}: {', '.join(ratios) or 'no rival ran'}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--warm", action="store_true", help="first compile Humming's kernels in parallel")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--context", type=int, default=128, help="tokens already in the cache")
    parser.add_argument("--steps", type=int, default=16, help="tokens decoded in each of three timed runs")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each library, and for --warm")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the script, on a CPU too")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--warm-one", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, options)
        return 0
    if options.warm_one is not None:
        warm(options.warm_one, options)
        return 0

    began = time.monotonic()
    count = HUMMING_SHAPES * len(options.batch) if options.warm else 0
    warmers = [start("--warm-one", str(index)) for index in range(count)]
    waiting = {library: start("--measure", library) for library in options.only}
    for warmer in warmers:
        finish("--warm", warmer, began + options.timeout - time.monotonic())
    rows = []
    for library, process in waiting.items():
        print(f"{library}, from {time.monotonic() - began:.0f} s", flush=True)
        for row in finish(library, process, options.timeout):
            rows.append(row)
            show(row)
    compare(rows)
    print(f"done in {time.monotonic() - began:.0f} s")
    return int({row["library"] for row in rows} != set(options.only))


if __name__ == "__main__":
    sys.exit(main())
