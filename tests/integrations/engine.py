"""Runs one vLLM engine in a process of its own: python -m tests.integrations.engine REQUEST ANSWER.

The request holds LLM's arguments, and the names in `_STEPS` of what to do once it has started.
"""

import json
import os
import random
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from tests.mock_driver import mocked

PROMPTS = [[5, 9, 2, 77, 31, 160, 8, 101, 44], list(range(3, 150, 2))]
# Small enough for many engines to share a card, and with no warm-up of kernels that these tests never run.
SETTINGS = {
    "quantization": "kgen",
    "max_model_len": 128,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.02,
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
}


def environment(folder):
    """Keeps vLLM on this machine, and its compiled graphs in `folder`."""
    return os.environ | {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def scores(llm, lora=None, prompts=PROMPTS):
    """Each prompt with the tokens that it then decodes, and their log-probabilities."""
    from vllm import SamplingParams

    greedy = SamplingParams(max_tokens=8, temperature=0, prompt_logprobs=0, logprobs=0, ignore_eos=True)
    prompts, found = [{"prompt_token_ids": each} for each in prompts], []
    for result in llm.generate(prompts, greedy, lora_request=lora, use_tqdm=False):
        (output,) = result.outputs
        tokens = [*result.prompt_token_ids, *output.token_ids]
        steps = [*result.prompt_logprobs, *output.logprobs]
        found.append([tokens, [step[token].logprob for token, step in zip(tokens[1:], steps[1:])]])
    return found


def operators(llm, _):
    """How often a step runs each of kgen's. The prompt is too long for a CUDA graph, which hides them."""
    from vllm import SamplingParams

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        llm.generate(
            {"prompt_token_ids": PROMPTS[1]}, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False
        )
    counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith("kgen::")}
    counts.pop("kgen::moe", None)  # only the CPU build traces into its expert layers
    return {name.removeprefix("kgen::"): count for name, count in counts.items()}


def with_lora(llm, path):
    from vllm.lora.request import LoRARequest

    return scores(llm, LoRARequest("adapter", 1, path))


def after_sleep(llm, _):
    llm.sleep(level=1)
    llm.wake_up()
    return scores(llm)


def after_reload(llm, path):
    if llm.llm_engine.model_config.enable_sleep_mode:
        llm.sleep(level=2)  # which throws the weights away
        llm.wake_up()
    llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))  # if it was dummy
    llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
    return scores(llm)


def storage(llm, _):
    """For each rank, the bytes of kgen's parameters, and the bytes that were offloaded."""
    return llm.apply_model(_storage_of_rank)


def _storage_of_rank(model):
    from vllm.model_executor.offloader import get_offloader

    own = sum(each.nbytes for name, each in model.named_parameters() if ".kgen_" in name)
    return own, getattr(get_offloader(), "cpu_offload_bytes", 0)


def loaded_graphs(llm, _):
    from vllm.compilation.counter import compilation_counter

    return compilation_counter.num_aot_artifacts_loaded


def among_others(llm, count):
    """The scores of the first prompt alone, and then in the middle of so many others."""
    dice = random.Random(0)
    others = [dice.choices(range(160), k=dice.randrange(1, 100)) for _ in range(count)]
    crowd = [*others[: count // 2], PROMPTS[0], *others[count // 2 :]]
    return scores(llm, prompts=PROMPTS[:1])[0], scores(llm, prompts=crowd)[count // 2]


_STEPS = {
    each.__name__: each
    for each in (operators, with_lora, after_sleep, after_reload, storage, loaded_graphs, among_others)
}


def compile_as_on_a_gpu():
    """The CPU build would switch to a mode that runs none of vLLM's passes."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.platforms.cpu import CpuPlatform

    FixFunctionalizationPass.__call__ = lambda *_: None  # it only saves copies, and names the GPU's operators
    usual = CpuPlatform.check_and_update_config

    def keeping_mode(config):
        compilation = config.compilation_config
        mode = compilation.mode
        usual(config)
        compilation.mode, compilation.backend, compilation.ir_enable_torch_wrap = mode, "inductor", True
        compilation.compile_sizes, compilation.inductor_compile_config["size_asserts"] = [], True

    CpuPlatform.check_and_update_config = staticmethod(keeping_mode)


def keep_torchs_operators():
    """Under VLLM_BATCH_INVARIANT, vLLM would replace some with Triton's, which the CPU build lacks."""
    from vllm.model_executor.determinism import batch_invariant

    batch_invariant.enable_batch_invariant_mode = lambda: None


def register_in_this_process(folder):
    """Given the class, vLLM starts no process to inspect it."""
    from vllm import ModelRegistry

    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def main(request):
    from vllm import LLM, SamplingParams

    SamplingParams.for_sampler_warmup = partial(SamplingParams, temperature=0)  # compiles no unused sampler
    steps = {name: request.pop(name) for name in _STEPS if name in request}
    compiled, on_mock_driver = request.pop("compiled", False), request.pop("on_mock_driver", False)
    mode = {"enforce_eager": True}
    if compiled:
        mode = {
            "compilation_config": {"mode": 3, "backend": "inductor", "cudagraph_capture_sizes": [1, 2, 16]}
        }
    if compiled and not torch.cuda.is_available():
        compile_as_on_a_gpu()
    if os.environ.get("VLLM_BATCH_INVARIANT") and not torch.cuda.is_available():
        keep_torchs_operators()
    register_in_this_process(request["model"])
    small = {"skip_tokenizer_init": True, "max_num_seqs": 4, "enable_prefix_caching": False}
    with mocked() if on_mock_driver else nullcontext() as driver:
        llm = LLM(**SETTINGS | small | mode | request)
        if driver:
            os.environ["KGEN_NO_COMPILE"] = "1"
        answer = {"scores": scores(llm), "launches": driver and len(driver.launches)}
        return answer | {name: _STEPS[name](llm, argument) for name, argument in steps.items()}


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(sys.argv[1]))))
