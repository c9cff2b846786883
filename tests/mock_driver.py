"""A CUDA driver that keeps the rules of contexts and runs nothing, to go under kgen.runtime.driver."""

import ctypes
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from cuda.bindings import driver as real

from kgen.runtime import driver
from kgen.runtime.devices import GPUS

OK = real.CUresult.CUDA_SUCCESS
STRICT = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


@dataclass
class Function:
    name: str
    context: int
    cubin: bytes
    shared_limit: int = 48 << 10


@dataclass
class Launch:
    function: Function
    grid: tuple
    stream: int
    dependent: bool
    first_word: bytes  # of the arguments


@dataclass
class _Thread(threading.local):
    contexts: list = field(default_factory=list)
    capture_mode: object = STRICT


class MockDriver:
    """Card i has the context 100 + i."""

    def __init__(self, capabilities=((9, 0),), version=13000, sm_count=132):
        self.capabilities, self.version, self.sm_count = capabilities, version, sm_count
        self.thread, self.capturing = _Thread(), False
        self.functions, self.launches = [], []

    def __getattr__(self, name):
        assert not name.startswith("cu") or name.endswith("_t"), f"the mock driver has no {name}"
        return getattr(real, name)

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGet(self, index):
        return (
            (OK, index) if index < len(self.capabilities) else (real.CUresult.CUDA_ERROR_INVALID_DEVICE, None)
        )

    def cuDeviceGetAttribute(self, which, device):
        major, minor = self.capabilities[device]
        return OK, {"MAJOR": major, "MINOR": minor, "COUNT": self.sm_count}[which.name.split("_")[-1]]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, 100 + device

    def cuCtxGetCurrent(self):
        return OK, self.thread.contexts[-1] if self.thread.contexts else 0

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.thread.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.thread.capture_mode = self.thread.capture_mode, mode
        return OK, previous

    def cuModuleLoadData(self, cubin):
        if not self.thread.contexts:
            return real.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        if self.capturing and self.thread.capture_mode == STRICT:
            return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, None
        return OK, (self.thread.contexts[-1], cubin)

    def cuModuleGetFunction(self, module, name):
        if name + b"\0" not in module[1]:
            return real.CUresult.CUDA_ERROR_NOT_FOUND, None
        self.functions.append(function := Function(name.decode(), *module))
        return OK, function

    def cuFuncSetAttribute(self, function, attribute, value):
        function.shared_limit = value
        return (OK,)

    def cuTensorMapEncodeTiled(self, *arguments):
        return (
            (OK, real.CUtensorMap()) if self.thread.contexts else (real.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        )

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        if self.cuCtxGetCurrent()[1] != function.context:
            return (real.CUresult.CUDA_ERROR_INVALID_HANDLE,)
        if config.sharedMemBytes > function.shared_limit or not config.gridDimX or config.gridDimY > 65535:
            return (real.CUresult.CUDA_ERROR_INVALID_VALUE,)
        first_word = ctypes.string_at(ctypes.c_void_p.from_address(pointers).value, 8)
        grid = config.gridDimX, config.gridDimY
        self.launches.append(Launch(function, grid, int(config.hStream), bool(config.numAttrs), first_word))
        return (OK,)


@contextmanager
def mocked(**machine):
    """Installs a mock driver, and has CPU tensors go to its first card."""
    mock = MockDriver(**machine)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "cuda", mock)
        patch.setitem(GPUS, torch.device("cpu"), driver.Gpu(0, lambda: 0))
        yield mock
