"""Fixtures that let one test body serve both the GPU and the emulator."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.emulator import emulated


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _temporary_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("KGEN_CACHE_DIR"):
            patch.setenv("KGEN_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(scope="session")
def emulator():
    """For tests that always emulate. A machine with a GPU can test the kernels without g++."""
    if torch.cuda.is_available() and not shutil.which("g++"):
        pytest.skip("the emulator needs g++")


@pytest.fixture
def device():
    """Where tensors go for kgen's kernels to run on them: the GPU, or else the emulated one."""
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with emulated():
            yield "cpu"


@pytest.fixture(scope="session")
def fixtures():
    """The folder that holds vectors/ and checkpoints/."""
    if not os.environ.get("KGEN_FIXTURES"):
        pytest.skip("KGEN_FIXTURES is not set")
    return Path(os.environ["KGEN_FIXTURES"])
