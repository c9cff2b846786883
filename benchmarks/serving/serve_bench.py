"""Whole models with random weights in vLLM's engine: kgen against vLLM's own kernels.

The engines start side by side, and a file lock then has each measure alone. Prints CSV rows of model, engine,
measure and value, and then kgen's speed over the best of the others.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from serve_models import MODELS

Results = Mapping[tuple[str, str], Mapping[str, float]]  # by model and measure, then by engine


def parser() -> argparse.ArgumentParser:
    own = argparse.ArgumentParser(description=__doc__)
    own.add_argument("models", choices=MODELS, nargs="+")
    own.add_argument("--engines", nargs="+", help="default: all that each model has")
    own.add_argument("--mode", choices=["eager", "graphs", "compile"], default="compile")
    own.add_argument("--batch-invariant", action="store_true", help="also counts log-probabilities that vary")
    own.add_argument("--layers", type=int, help="default: all of the model's")
    own.add_argument("--batches", type=int, nargs="+", default=[1, 16, 128])
    own.add_argument("--context", type=int, default=128, help="prompt tokens before decoding")
    own.add_argument("--steps", type=int, default=32)
    own.add_argument("--prefill-batch", type=int, default=4)
    own.add_argument("--prefill-length", type=int, default=1024)
    own.add_argument("--config", type=json.loads, default={}, help="JSON that overrides config.json")
    own.add_argument("--llm", type=json.loads, default={}, help="JSON that overrides LLM's arguments")
    own.add_argument("--logs", type=Path, help="a folder for each engine's log, with its dearest kernels")
    return own


def speed_ups(results: Results) -> Iterator[str]:
    """By the GPU's own time, which a busy host cannot blur, and for prefill by the clock too."""
    for (model, measure), values in results.items():
        peers = {engine: value for engine, value in values.items() if engine != "kgen"}
        if "kgen" in values and peers and measure.startswith(("device", "prefill")):
            power = 1 if measure.startswith("prefill") else -1
            best = max(peers, key=lambda engine: peers[engine] ** power)
            yield f"# {model}, {measure}: {(values['kgen'] / peers[best]) ** power:.2f}x {best}"


def main() -> int:
    args = parser().parse_args()
    pairs = [
        (model, each) for model in args.models for each in MODELS[model].engines_for(args.batch_invariant)
    ]
    if unknown := {*(args.engines or ())} - {engine for _, engine in pairs}:
        parser().error(f"these models have no engine {', '.join(sorted(unknown))}")
    logs, running = args.logs or Path(tempfile.mkdtemp(prefix="serve_bench-")), {}
    logs.mkdir(parents=True, exist_ok=True)
    for model, engine in (pair for pair in pairs if not args.engines or pair[1] in args.engines):
        command = sys.executable, Path(__file__).with_name("serve_engine.py"), model, engine, *sys.argv[1:]
        with open(log := logs / f"{model}-{engine}.log", "w") as file:
            running[model, engine] = log, subprocess.Popen(command, stdout=file, stderr=file)

    results: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for (model, engine), (log, process) in running.items():
        process.wait()
        lines = log.read_text().splitlines()
        for measure, value in (line.split(",")[-2:] for line in lines if "RESULT," in line):
            results[model, measure][engine] = float(value)
            print(model, engine, measure, value, sep=",", flush=True)
        if process.returncode:
            print(f"{log} failed:", *(line[:200] for line in lines[-12:]), sep="\n", file=sys.stderr)
    print(*speed_ups(results), sep="\n")
    return int(any(process.returncode for _, process in running.values()))


if __name__ == "__main__":
    sys.exit(main())
