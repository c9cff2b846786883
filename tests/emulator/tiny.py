"""Runs a few lines of CUDA as a kernel, to test the emulator itself."""

from __future__ import annotations

import struct
from importlib.resources import files

import jinja2
import torch

from kgen.jit.program import HOPPER, Program
from tests.emulator.gpu import EmulatedGpu

_KERNEL = """
struct Params {{ TensorMap map; u8 *in, *other, *out; int mode; }};
struct Shared {{ alignas(1024) u8 a[8192], b[8192]; Barrier full, empty; }};
using namespace ptx;
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__({cluster}, 1, 1)
tiny(const __grid_constant__ Params p) {{
  Shared& s = shared<Shared>();
  const int i = threadIdx.x, lane = i % 32, warp = i / 32, mode = p.mode;
  int *in = (int*)p.in, *other = (int*)p.other, *out = (int*)p.out;
  if (mode >= 0) wait_for_inputs();
{body}
}}
"""


def tiny_program(body: str, threads: int = 128, cluster: int = 1) -> Program:
    spec = {"name": "tiny", "threads": threads, "shared_bytes": 17 << 10}
    without_wrappers = jinja2.Environment(loader=jinja2.FunctionLoader(lambda name: ""))
    prelude = without_wrappers.from_string((files("kgen") / "templates/prelude.cuh").read_text())
    source = prelude.render(spec=spec) + _KERNEL.format(body=body, cluster=cluster)
    return Program("tiny", source, HOPPER, threads, 17 << 10, cluster)


def run(
    program: Program,
    out: torch.Tensor,
    *inputs: torch.Tensor,
    mode: int = 0,
    boxes: tuple[torch.Tensor, int, int] | None = None,
    blocks: tuple[int, int] | None = None,
    seed: int = 0,
) -> torch.Tensor:
    """`boxes` is a matrix of bytes with a box's rows and bytes. `mode` picks among a kernel's cases."""
    gpu, tensor_map = EmulatedGpu(HOPPER, 1, seed), b""
    if boxes:
        matrix, *box = boxes
        tensor_map = gpu.tensor_map(matrix.data_ptr(), *matrix.shape, matrix.stride(0), *box)
    pointers = [*(tensor.data_ptr() for tensor in inputs), 0, 0][:2]
    packed = struct.pack("128s3Pi36x", tensor_map, *pointers, out.data_ptr(), mode)
    gpu.load(program)(*(blocks or (program.cluster, 1)), packed)
    return out
