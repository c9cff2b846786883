"""One of serve_bench.py's engines: serve_engine.py MODEL ENGINE, and then that script's own arguments."""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from serve_bench import parser
from serve_models import MODELS, Engine, Fields

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",  # it runs nvcc for each shape, and so starts slowly
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
SLACK = 16  # tokens that early requests decode while the later ones prefill
PROFILED_STEPS, PROFILED_PREFILLS = 10, 3
CROWD = 64  # requests, among which a prompt must score as it does alone
REQUEST_IDS = map(str, count())


def start(config: Fields, engine: Engine, args: argparse.Namespace, folder: str) -> Any:
    import serve_weights
    from vllm import LLM, ModelRegistry, SamplingParams

    Path(folder, "config.json").write_text(json.dumps(config))
    # vLLM's own class, where it might choose its Transformers backend. No process then has to inspect it.
    (name,), module = config["architectures"], f"vllm.model_executor.models.{config['model_type']}"
    ModelRegistry.register_model(name, getattr(import_module(module), name))
    SamplingParams.for_sampler_warmup = partial(SamplingParams, temperature=0)  # compiles no unused sampler
    options: Fields = {"kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}}
    if args.mode == "eager":
        options["enforce_eager"] = True
    else:
        uncompiled = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"} if args.mode == "graphs" else {}
        options["compilation_config"] = uncompiled | {
            "decode_cudagraph_capture_request_sizes": args.batches,
            "prefill_cudagraph_capture_token_sizes": args.batches[-1:],
        }
    length, prefill = args.context + args.steps + SLACK, args.prefill_batch * args.prefill_length
    requests = max(*args.batches, CROWD * args.batch_invariant)
    tokens = max(requests * (length + 16), prefill + 16 * args.prefill_batch) + 1024
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    options |= {
        "max_model_len": max(length, args.prefill_length) + 16,
        "max_num_seqs": max(requests, args.prefill_batch),
        "max_num_batched_tokens": prefill,
        "kv_cache_memory_bytes": tokens * token_bytes,
        "gpu_memory_utilization": 0.05,  # only what must be free at the start
        "enable_prefix_caching": False,
    }
    serve_weights.replace_vllms_dummies()
    llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options | engine.arguments | args.llm)
    llm.apply_model(serve_weights.replace_kgens_dummies)
    return llm


def greedy(tokens: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def prompt(length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.choices(range(1000), k=length)}


def with_requests(llm: Any, batch: int, args: argparse.Namespace) -> Any:
    for _ in range(batch):
        llm.llm_engine.add_request(next(REQUEST_IDS), prompt(args.context), greedy(args.steps + SLACK))
    return llm.llm_engine


def decode_rate(llm: Any, batch: int, args: argparse.Namespace) -> float:
    """Tokens a second, from the median of engine steps in which every request decodes."""
    engine, seconds = with_requests(llm, batch, args), []
    while engine.has_unfinished_requests():
        before = time.perf_counter()
        if len(engine.step()) == batch:
            seconds.append(time.perf_counter() - before)
    return batch / statistics.median(seconds[2:-2] or seconds)


def busy_microseconds(step: Callable[[], object], steps: int, label: object) -> float:
    """How long a step keeps the GPU busy. Lists the dearest kernels."""
    import torch

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    busy: Counter[str] = Counter()
    kernels, reached = [event for event in profile.events() if event.device_type.name == "CUDA"], 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):  # overlaps count once
        span = kernel.time_range
        busy[kernel.name[:70]] += (span.end - max(reached, span.start)) / steps
        reached = span.end
    for name, microseconds in busy.most_common(16):
        print(f"KERNEL,{label},{microseconds:.0f},{name}")
    return sum(busy.values())


def decode_microseconds(llm: Any, batch: int, args: argparse.Namespace) -> float:
    engine = with_requests(llm, batch, args)
    for _ in range(SLACK):
        engine.step()
    microseconds = busy_microseconds(engine.step, PROFILED_STEPS, batch)
    while engine.has_unfinished_requests():
        engine.step()
    return microseconds


def prefill_step(llm: Any, args: argparse.Namespace) -> Callable[[], object]:
    prompts = [prompt(args.prefill_length) for _ in range(args.prefill_batch)]
    return partial(llm.generate, prompts, greedy(1), use_tqdm=False)


def prefill_rate(llm: Any, args: argparse.Namespace) -> float:
    seconds = []
    for _ in range(5):
        step, before = prefill_step(llm, args), time.perf_counter()
        step()
        seconds.append(time.perf_counter() - before)
    return args.prefill_batch * args.prefill_length / statistics.median(seconds)


def varying_scores(llm: Any, args: argparse.Namespace) -> int:
    """How many log-probabilities, of a prompt and of what it decodes, differ alone and in a crowd."""
    from vllm import SamplingParams

    scored = SamplingParams(
        temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, prompt_logprobs=0, logprobs=0
    )

    def first_scores(prompts: list[Any]) -> list[float]:
        result = llm.generate(prompts, [scored, *[greedy(8)] * (len(prompts) - 1)], use_tqdm=False)[0]
        steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        return [min(each.logprob for each in step.values()) for step in steps]

    own, others = prompt(args.context), [prompt(random.randint(1, args.context)) for _ in range(CROWD - 1)]
    return sum(a != b for a, b in zip(first_scores([own]), first_scores([own, *others]), strict=True))


def report(measure: str, value: float) -> None:
    print(f"RESULT,{measure},{value:.1f}", flush=True)


def main() -> None:
    started, turns = (
        time.perf_counter(),
        os.open(Path(tempfile.gettempdir(), "serve_bench.lock"), os.O_CREAT, 0o644),
    )
    fcntl.flock(turns, fcntl.LOCK_SH)  # so that none measures until all have started
    model, args = MODELS[sys.argv[1]], parser().parse_args(sys.argv[3:])
    engine = model.engines_for(args.batch_invariant)[sys.argv[2]]
    layers = {"num_hidden_layers": args.layers} if args.layers else {}
    os.environ.update(ENVIRONMENT)
    if args.batch_invariant:
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    if engine.disabled_kernels:
        os.environ["VLLM_DISABLED_KERNELS"] = engine.disabled_kernels

    with tempfile.TemporaryDirectory() as folder:
        llm = start(model.config | layers | args.config, engine, args, folder)
        report("start-up s", time.perf_counter() - started)
        measures = {f"decode {n} tok/s": partial(decode_rate, llm, n, args) for n in args.batches}
        measures["prefill tok/s"] = partial(prefill_rate, llm, args)
        for measure in measures.values():  # whatever compiles on first use does so now
            measure()
        if args.batch_invariant:
            report("varying log-probabilities", varying_scores(llm, args))
        report("warm s", time.perf_counter() - started)
        fcntl.flock(turns, fcntl.LOCK_UN)
        fcntl.flock(turns, fcntl.LOCK_EX)
        for n in args.batches:  # last, since the profiler slows the host for good
            measures[f"device {n} us"] = partial(decode_microseconds, llm, n, args)
        measures["device prefill us"] = partial(
            busy_microseconds, prefill_step(llm, args), PROFILED_PREFILLS, "prefill"
        )
        for name, measure in measures.items():
            report(name, measure())


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # vLLM's shutdown is slow, and others may be waiting for the lock
