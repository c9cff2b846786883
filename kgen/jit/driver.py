"""The CUDA driver: loading cubins, describing tensors to TMA, and launching."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache as memoized
from functools import lru_cache, partial
from typing import Any

from cuda.bindings import driver as cuda

from kgen.common.environment import switch
from kgen.errors import DeviceError
from kgen.jit import cache
from kgen.jit.program import SHARED_BYTES, Launch, Program, arch_for, capability, stand_in

_MAX_ARGUMENT_BYTES = 4096
_TENSOR_MAP_BYTES = 128
_GREEN_CONTEXTS = 12040  # the first driver that has them
_MOST_CALLERS = 1024
# CUlaunchConfig: the grid's x and y, what is fixed for a kernel, the stream, and the attributes.
_CONFIG = struct.Struct("II20sP12s")
_GEOMETRY = struct.Struct("5I")  # the grid's z, the block, and its shared bytes
_ATTRIBUTES = struct.Struct("PI")

_PDL = cuda.CUlaunchAttribute()
_PDL.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_PDL.value.programmaticStreamSerializationAllowed = 1


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    if result[0]:
        raise DeviceError(f"the CUDA driver reported {cuda.CUresult(result[0]).name} while {doing}")
    return result[1] if len(result) > 1 else None


def version() -> int:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    return int(_checked(cuda.cuDriverGetVersion(), "reading its version"))


def _attributes(program: Program) -> Iterator[tuple[Any, int]]:
    names = cuda.CUfunction_attribute
    yield names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, program.shared_bytes
    if program.carveout:
        percent = min(100, 100 * program.carveout // SHARED_BYTES[program.arch])  # the driver rounds up
        yield names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent


class _LaunchBuffers(threading.local):
    """A launch's configuration and arguments, filled in place: building them costs 13 µs a call."""

    def __init__(self) -> None:
        self.config = cuda.CUlaunchConfig()
        self.config_bytes = (ctypes.c_char * _CONFIG.size).from_address(self.config.getPtr())
        self.arguments = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        self.pointers = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.all = (
            self.config,
            self.config_bytes,
            self.arguments,
            ctypes.addressof(self.pointers),
        )


class Card:
    """One GPU, with the kernels that are loaded on it. They belong to no context, and run in any.

    Given `arch`, it stands in for a card of that target: see `stand_in`.
    """

    def __init__(self, index: int, current_stream: Callable[[], int], arch: str | None = None) -> None:
        _checked(cuda.cuInit(0), "starting")
        self._device = _checked(cuda.cuDeviceGet(index), f"opening GPU {index}")

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(cuda.cuDeviceGetAttribute(which, self._device), f"reading {name}"))

        self.index, self.driver_version = index, version()
        own = arch_for(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR"))
        self.arch, self.native = arch or own, partial(stand_in, own)
        self.sm_count = attribute("MULTIPROCESSOR_COUNT")
        self.current_stream, self.buffers = current_stream, _LaunchBuffers()
        self._primary = _checked(cuda.cuDevicePrimaryCtxRetain(self._device), f"opening GPU {index}")
        self._callers: dict[tuple[int | None, int], Gpu] = {}  # by context and stream
        self.share = memoized(partial(Gpu, self))
        # Kernels are never unloaded: a captured graph may outlive every object that launched them.
        self.kernel = memoized(self._kernel)
        # PyTorch's allocator hands the same addresses out again and again, so most maps repeat.
        self.tensor_map = lru_cache(maxsize=4096)(self._tensor_map)

    def current(self) -> Gpu:
        """This card as the calling thread's context and stream have it. Ask again for each call."""
        caller = cuda.cuCtxGetId(None)[1], self.current_stream()
        return self._callers.get(caller) or self._meet(caller)

    def _meet(self, caller: tuple[int | None, int]) -> Gpu:
        # Asking for the stream may have given this thread a context, but others that have none share its key.
        visiting = caller[0] is None or int(cuda.cuCtxGetDevice()[1]) != int(self._device)
        doing = f"counting the SMs of GPU {self.index}"
        with self.entered() if visiting else nullcontext():
            context, sm_count = _checked(cuda.cuStreamGetCtx(caller[1]), doing), self.sm_count
            if int(context) != int(self._primary) and self.driver_version >= _GREEN_CONTEXTS:
                sms = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
                sm_count = _checked(cuda.cuCtxGetDevResource(context, sms), doing).sm.smCount
        if len(self._callers) >= _MOST_CALLERS:
            self._callers.clear()
        return self._callers.setdefault(caller, self.share(sm_count, visiting))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Use this card on any thread, and leave the thread's own context as it was."""
        _checked(cuda.cuCtxPushCurrent(self._primary), f"switching to GPU {self.index}")
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    def _kernel(self, program: Program) -> Any:
        program = self.native(program)
        cubin = cache.cubin(program, self.driver_version)
        doing = f"loading {program.name}"
        with self.entered():
            # Loading touches no stream, so it is allowed even while a graph is being captured.
            relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = _checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed), doing)
            try:
                library = _checked(cuda.cuLibraryLoadData(cubin, None, None, 0, None, None, 0), doing)
                kernel = _checked(cuda.cuLibraryGetKernel(library, program.name.encode()), doing)
                for attribute, value in _attributes(program):
                    _checked(cuda.cuKernelSetAttribute(attribute, value, kernel, self._device), doing)
                _checked(cuda.cuKernelGetFunction(kernel), doing)  # or its first launch would load it
            finally:
                cuda.cuThreadExchangeStreamCaptureMode(mode)
        return cuda.CUfunction(int(kernel))  # a launch takes either handle, and converts this one for free

    def _tensor_map(
        self, address: int, rows: int, row_bytes: int, pitch: int, box_rows: int, box_bytes: int
    ) -> bytes:
        """Describe a matrix of bytes that is copied in boxes, swizzled as wide as a box's row."""
        with self.entered():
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
                # 128 bytes gains 1% on an H200's FP8 experts, and loses as much on an H100.
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        encoded = _checked(result, f"describing a tensor of {rows} rows of {row_bytes} bytes")
        return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


class Gpu:
    """The share of a card that a caller has: all of its SMs, or those of a green context.

    A `visiting` caller has no context, or another card's, so its launches enter this card's primary one.
    """

    def __init__(self, card: Card, sm_count: int, visiting: bool) -> None:
        self._card, self._visiting, self.sm_count = card, visiting, sm_count
        self.index, self.arch, self.driver_version = card.index, card.arch, card.driver_version
        self.tensor_map = card.tensor_map
        self.load = memoized(self._load)

    def limited_to(self, sm_count: int) -> Gpu:
        return self._card.share(min(sm_count, self.sm_count), self._visiting)

    def compile_ahead(self, programs: Sequence[Program]) -> None:
        """Shortens the wait for `load` of several programs."""
        cache.compile_ahead(list(map(self._card.native, programs)), self.driver_version)

    def _load(self, program: Program) -> Launch:
        """A function that launches `program` on this card's current stream."""
        card = self._card
        kernel, geometry = (
            card.kernel(program),
            _GEOMETRY.pack(1, program.threads, 1, 1, program.shared_bytes),
        )
        with_pdl = switch("KGEN_DEPENDENT_LAUNCH", True) and capability(self.arch) >= 90
        attributes, launch_kernel = _ATTRIBUTES.pack(_PDL.getPtr(), with_pdl), cuda.cuLaunchKernelEx
        buffers, current_stream, fill = card.buffers, card.current_stream, _CONFIG.pack_into

        def launch(x: int, y: int, packed: bytes) -> None:
            config, config_bytes, arguments, pointers = buffers.all
            arguments.raw = packed
            fill(config_bytes, 0, x, y, geometry, current_stream(), attributes)
            result = launch_kernel(config, kernel, pointers, 0)
            if result[0]:
                _checked(result, f"launching {program.name}")

        return card.entered()(launch) if self._visiting else launch
