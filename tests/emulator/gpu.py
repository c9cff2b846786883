"""A stand-in for the driver's Card and Gpu, whose memory is that of CPU tensors."""

from __future__ import annotations

import copy
import ctypes
import random
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from kgen.jit.program import HOPPER, SHARED_BYTES, Program, capability, checked_arch
from kgen.runtime.devices import CARDS
from tests.emulator import build, tensors
from tests.emulator.build import EmulatorError

_LAUNCH = struct.Struct("5PQ6i")  # emu::Launch
_MAP = struct.Struct("8s7q64x")  # emu::Map, padded to a CUtensorMap


class KernelFault(Exception):
    """A kernel did something that is wrong on a GPU, whether or not a GPU would have shown it."""


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise EmulatorError(complaint)


@cache
def _run_grid() -> Callable[[bytes], bytes | None]:
    # The emulator's state is global, so it keeps the GIL while it runs.
    function = ctypes.PyDLL(str(build.runtime_library())).emu_launch
    function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_char_p
    return function


class _Kernel:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.path = build.kernel_library(program)
        library = ctypes.CDLL(str(self.path))
        self.entry = ctypes.cast(library.emu_kernel, ctypes.c_void_p).value
        self.params_bytes, *self.image = (ctypes.c_uint64 * 3).in_dll(library, "emu_facts")

    def launch(self, blocks_x: int, blocks_y: int, packed: bytes, seed: int) -> None:
        program = self.program
        _require(
            0 < blocks_x < 1 << 31 and 0 < blocks_y <= 65535 and blocks_x % program.cluster == 0,
            f"{program.name}: no grid of {blocks_x} by {blocks_y} blocks in clusters of {program.cluster}",
        )
        _require(
            len(packed) == self.params_bytes,
            f"{program.name}: sizeof(Params) is {self.params_bytes}, but {len(packed)} bytes were packed",
        )
        buffer = ctypes.create_string_buffer(len(packed) + 64)
        params = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 64
        ctypes.memmove(params, bytes(packed), len(packed))
        storages = tensors.live_storages()  # held until the kernel ends
        bounds = tensors.address_ranges(storages)
        table = (ctypes.c_uint64 * len(bounds))(*bounds)
        pointers = self.entry, params, ctypes.addressof(table), *self.image
        geometry = blocks_x, blocks_y, program.threads, program.shared_bytes, program.cluster
        if report := _run_grid()(_LAUNCH.pack(*pointers, seed, len(bounds) // 2, *geometry)):
            raise KernelFault(f"{program.name}: {self._with_source(report.decode())}")

    def _with_source(self, report: str) -> str:
        source = self.program.source.splitlines()
        for address in set(re.findall(r"\{([0-9a-f]+)\}", report)):
            lines = build.source_lines(self.path, address)
            quoted = "".join(f"\n    line {line}: {source[line - 1].strip()}" for line in lines)
            report = report.replace(f"{{{address}}}", quoted)
        return report


_kernel = cache(_Kernel)


class EmulatedGpu:
    index = 0
    driver_version = None
    fills_rows = True  # a test may forbid loads past a tensor's last row, which are legal but slow

    def __init__(self, arch: str, sm_count: int, seed: int) -> None:
        self.arch, self.sm_count = checked_arch(arch), sm_count
        self.launched: list[Program] = []
        self._seeds = random.Random(seed)
        self._shares = {sm_count: self}

    def current(self) -> EmulatedGpu:
        return self

    def limited_to(self, sm_count: int) -> EmulatedGpu:
        share = copy.copy(self)  # whose launches go on the same list
        share.sm_count = min(sm_count, self.sm_count)
        return self._shares.setdefault(share.sm_count, share)

    def compile_ahead(self, programs: list[Program]) -> None:
        """NVRTC has no part in an emulated run."""

    def load(self, program: Program) -> Callable[[int, int, bytes], None]:
        name, threads, cluster = program.name, program.threads, program.cluster
        declared = re.search(r"__cluster_dims__\((\d+)", program.source)
        _require(program.arch == self.arch, f"{name} is for {program.arch}, and this GPU is {self.arch}")
        _require(0 < threads <= 1024 and threads % 32 == 0, f"{name}: no block of {threads} threads")
        _require(
            0 <= program.shared_bytes <= SHARED_BYTES[self.arch],
            f"{name}: {self.arch} has no room for {program.shared_bytes} bytes of shared memory",
        )
        _require(
            1 <= cluster <= (8 if capability(self.arch) >= 90 else 1),
            f"{name}: {self.arch} has no cluster of {cluster} blocks",
        )
        _require(
            int(declared[1]) == cluster if declared else cluster == 1 or "__cluster_dims__" in program.source,
            f"{name}: the source does not declare clusters of {cluster}",
        )
        kernel = _kernel(program)

        def launch(blocks_x: int, blocks_y: int, packed: bytes) -> None:
            self.launched.append(program)
            kernel.launch(blocks_x, blocks_y, packed, self._seeds.getrandbits(64))

        return launch

    def tensor_map(
        self, address: int, rows: int, row_bytes: int, pitch: int, box_rows: int, box_bytes: int
    ) -> bytes:
        _require(capability(self.arch) >= 90, f"{self.arch} has no tensor maps")
        _require(address and address % 16 == 0, f"a tensor map cannot start at {address:#x}")
        _require(
            0 < rows <= 1 << 32 and 0 < row_bytes <= 1 << 32,
            f"a tensor map cannot have {rows} rows of {row_bytes} bytes",
        )
        _require(
            row_bytes <= pitch < 1 << 40 and pitch % 16 == 0,
            f"a tensor map's rows of {row_bytes} bytes cannot have a pitch of {pitch}",
        )
        _require(
            0 < box_rows <= 256 and box_bytes in (32, 64, 128),
            f"a tensor map's box cannot have {box_rows} rows of {box_bytes} bytes",
        )
        return _MAP.pack(b"kgen map", address, rows, row_bytes, pitch, box_rows, box_bytes, self.fills_rows)


@contextmanager
def emulated(arch: str = HOPPER, sm_count: int = 4, seed: int = 0) -> Iterator[EmulatedGpu]:
    """Inside this block, kgen treats the CPU as a GPU. The seed orders blocks, warps and copies."""
    cpu, gpu = torch.device("cpu"), EmulatedGpu(arch, sm_count, seed)
    previous, CARDS[cpu] = CARDS[cpu], gpu  # type: ignore[assignment]
    try:
        yield gpu
    finally:
        CARDS[cpu] = previous
