"""The CUDA driver: loading cubins, describing tensors to the copy engine, and launching."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache as memoized
from functools import lru_cache
from typing import Any

from cuda.bindings import driver as cuda

from kgen.errors import DeviceError
from kgen.program import Program, arch_for, capability
from kgen.runtime import cache
from kgen.runtime.environment import switch

Launch = Callable[[int, int, bytes], None]  # blocks along x, blocks along y, the argument struct

_MAX_ARGUMENT_BYTES = 4096
_TENSOR_MAP_BYTES = 128
# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count.
_CONFIG = struct.Struct("7IPPI")


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    if result[0]:
        raise DeviceError(f"the CUDA driver reported {cuda.CUresult(result[0]).name} while {doing}")
    return result[1] if len(result) > 1 else None


def version() -> int:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    return int(_checked(cuda.cuDriverGetVersion(), "reading its version"))


class _LaunchBuffers(threading.local):
    """A launch's configuration and arguments, filled in place: building them costs 13 µs a call."""

    def __init__(self) -> None:
        self.config = cuda.CUlaunchConfig()
        self.config_bytes = (ctypes.c_char * _CONFIG.size).from_address(self.config.getPtr())
        self.overlap = cuda.CUlaunchAttribute()
        self.overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self.overlap.value.programmaticStreamSerializationAllowed = 1
        self.arguments = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        self.pointers = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.all = (
            self.config,
            self.config_bytes,
            self.overlap.getPtr(),
            self.arguments,
            ctypes.addressof(self.pointers),
        )


class Gpu:
    """One card. Everything that kgen asks of the hardware goes through this class."""

    def __init__(self, index: int, current_stream: Callable[[], int]) -> None:
        _checked(cuda.cuInit(0), "starting")
        device = _checked(cuda.cuDeviceGet(index), f"opening GPU {index}")

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(cuda.cuDeviceGetAttribute(which, device), f"reading {name}"))

        self.index, self.driver_version = index, version()
        self.arch = arch_for(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR"))
        self.sm_count = attribute("MULTIPROCESSOR_COUNT")
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(device), f"opening GPU {index}")
        self._current_stream = current_stream
        self._buffers = _LaunchBuffers()
        # Modules are never unloaded: a captured graph may outlive every object that launched them.
        self.load = memoized(self._load)
        # PyTorch's allocator hands the same addresses out again and again, so most maps repeat.
        self.tensor_map = lru_cache(maxsize=4096)(self._tensor_map)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Use this card on any thread, and leave the thread's own context as it was."""
        _checked(cuda.cuCtxPushCurrent(self._context), f"switching to GPU {self.index}")
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    def compile_ahead(self, programs: Sequence[Program]) -> None:
        """Shortens the wait for `load` of several programs."""
        cache.compile_ahead(programs, self.driver_version)

    def _function(self, program: Program) -> Any:
        cubin = cache.cubin(program, self.driver_version)
        doing = f"loading {program.name}"
        with self._current():
            # Loading touches no stream, so it is allowed even while a graph is being captured.
            relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = _checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed), doing)
            try:
                module = _checked(cuda.cuModuleLoadData(cubin), doing)
                function = _checked(cuda.cuModuleGetFunction(module, program.name.encode()), doing)
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(cuda.cuFuncSetAttribute(function, limit, program.shared_bytes), doing)
            finally:
                cuda.cuThreadExchangeStreamCaptureMode(mode)
        return function

    def _load(self, program: Program) -> Launch:
        """A function that launches `program` on this card's current stream."""
        function, context = self._function(program), int(self._context)
        threads, shared_bytes = program.threads, program.shared_bytes
        attributes = int(switch("KGEN_DEPENDENT_LAUNCH", True) and capability(self.arch) >= 90)
        buffers, current_stream, fill = self._buffers, self._current_stream, _CONFIG.pack_into

        def launch(blocks_x: int, blocks_y: int, packed: bytes) -> None:
            config, config_bytes, overlap, arguments, pointers = buffers.all
            arguments.raw = packed
            stream = current_stream()
            fill(
                config_bytes,
                0,
                blocks_x,
                blocks_y,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                overlap,
                attributes,
            )
            if int(cuda.cuCtxGetCurrent()[1]) == context:
                result = cuda.cuLaunchKernelEx(config, function, pointers, 0)
            else:
                with self._current():
                    result = cuda.cuLaunchKernelEx(config, function, pointers, 0)
            if result[0]:
                _checked(result, f"launching {program.name}")

        return launch

    def _tensor_map(
        self, address: int, rows: int, row_bytes: int, pitch: int, box_rows: int, box_bytes: int
    ) -> bytes:
        """Describe a matrix of bytes that is copied in boxes, swizzled as wide as a box's row."""
        with self._current():
            result = cuda.cuTensorMapEncodeTiled(
                cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                2,
                address,
                [cuda.cuuint64_t(row_bytes), cuda.cuuint64_t(rows)],
                [cuda.cuuint64_t(pitch)],
                [cuda.cuuint32_t(box_bytes), cuda.cuuint32_t(box_rows)],
                [cuda.cuuint32_t(1), cuda.cuuint32_t(1)],
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box_bytes}B"),
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        encoded = _checked(result, f"describing a tensor of {rows} rows of {row_bytes} bytes")
        return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
