"""Loading beside other threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch

from tests.models.tiny import llama, load, transformers
from tests.sandbox import python

# The other thread stays inside transformers' __init__ until this one waits for it there.
BESIDE_AN_IMPORT = """
import sys, threading, time, traceback
import kgen, kgen.nn

inside, main = threading.Event(), threading.get_ident()

def main_waits():
    frames = traceback.walk_stack(sys._current_frames()[main])
    return any(getattr(frame.f_locals.get("self"), "name", None) == "transformers" for frame, _ in frames)

def hold(event, arguments):
    if event == "import" and arguments[0].startswith("transformers.") and not inside.is_set():
        inside.set()
        while not main_waits():
            time.sleep(0.01)

sys.addaudithook(hold)
threading.Thread(target=__import__, args=["transformers"], daemon=True).start()
inside.wait()
print(type(kgen.from_pretrained(sys.argv[1], format="w8a16", device="cpu", progress=False)).__name__)
"""


def test_two_loads_at_once_keep_their_dtypes_and_leave_torch_as_it_was(tmp_path):
    llama("cpu").save_pretrained(tmp_path)
    both, build, init = threading.Barrier(2), transformers.LlamaModel.__init__, dict(vars(torch.nn.init))

    def overlapping(*args):
        with contextlib.suppress(threading.BrokenBarrierError):  # loads that take turns never meet
            both.wait(2)
        build(*args)

    def loaded_dtypes(dtype):
        return {p.dtype for p in load(tmp_path, format="w8a16", dtype=dtype, device="cpu").parameters()}

    with patch.object(transformers.LlamaModel, "__init__", overlapping), ThreadPoolExecutor(2) as pool:
        dtypes = list(pool.map(loaded_dtypes, [torch.float16, torch.bfloat16]))
    assert dtypes == [{torch.float16}, {torch.bfloat16}]
    assert torch.get_default_dtype() == torch.float32 and vars(torch.nn.init) == init


def test_the_first_load_can_meet_another_threads_import_of_transformers(tmp_path):
    llama("cpu").save_pretrained(tmp_path)
    assert python("-c", BESIDE_AN_IMPORT, tmp_path) == "LlamaForCausalLM\n"
