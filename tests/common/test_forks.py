"""Forks, and threads that outlive the main one."""

import pytest

from tests.sandbox import empty_cache, python

# A thread is held up inside `where` while the main one forks. The child then asks for a kernel of its own.
FORK_DURING = """
import os, signal, threading, time, kgen
from kgen import get_kernel
from {module} import {owner} as owner
parent, inside, original = os.getpid(), threading.Event(), owner.{name}
def slow(*arguments):
    if os.getpid() == parent and not inside.is_set():
        with lock:
            inside.set(), time.sleep(1)
    with lock:
        return original(*arguments)
lock, owner.{name} = threading.Lock(), slow
threading.Thread(target=lambda: get_kernel("w8a8", 1, 64, 128, arch="sm_80")).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(get_kernel("w8a8", 1, 80, 128, arch="sm_80").cubin[1:4] != b"ELF")
print(os.wait()[1])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


@pytest.mark.parametrize("where", ["kgen.select.picks.find", "kgen.jit.nvrtc.compile_program"])
def test_a_child_forked_while_a_thread_gets_a_kernel_inherits_no_lock(where):
    module, owner, name = where.rsplit(".", 2)
    assert python("-c", FORK_DURING.format(module=module, owner=owner, name=name)) == "0\n"


def test_a_thread_that_outlives_the_main_one_compiles_even_if_filelock_cannot_be_imported(tmp_path):
    # filelock 3.32 imports this module, which refuses to load once the main thread has ended.
    (tmp_path / "filelock.py").write_text("import concurrent.futures.thread")
    script = (
        "import threading, kgen\n"
        "def serve():\n"
        "    threading.main_thread().join()\n"
        "    print(kgen.get_kernel('w4a4', 1, 64, 128, arch='sm_80').cubin[1:4].decode())\n"
        "threading.Thread(target=serve).start()\n"
    )
    assert python("-c", script, cwd=tmp_path) == "ELF\n"
