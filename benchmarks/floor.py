"""The least time in which a chain of dependent kernels can read a given number of bytes each.

Every kernel reads a word that its predecessor wrote, streams its own cold buffer and writes a word
a block: a decode GEMV with the arithmetic left out. Prints CSV: bytes,launch,microseconds.
"""

from __future__ import annotations

import ctypes
import sys
from functools import lru_cache, partial
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from timing import copies_needed, microseconds

SOURCE = r"""
__device__ __forceinline__ uint4 load(const uint4* p) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
  return v;
}
extern "C" __global__ void __launch_bounds__(512) stream(const uint4* w, unsigned* token, int count) {
  constexpr int U = 8;
  const int share = (count + gridDim.x - 1) / gridDim.x;
  const int first = min(count, (int)blockIdx.x * share), last = min(count, first + share);
  uint4 v[U];
  auto fetch = [&](int at) {
#pragma unroll
    for (int u = 0; u < U; ++u) {
      const int i = at + u * 512 + threadIdx.x;
      v[u] = i < last ? load(w + i) : uint4{};
    }
  };
  if (MODE >= 1) asm volatile("griddepcontrol.launch_dependents;");
  if (MODE == 2 || MODE == 4) {  // a hint: harmless even if the predecessor writes these bytes
    const int at = first + (MODE == 4 ? U * 512 : 0) + threadIdx.x * 256;
    if (at < last && threadIdx.x < 32)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                   :: "l"(w + at), "r"(16 * min(256, last - at)));
  }
  if (MODE >= 3) fetch(first);  // a real read: only for bytes that no running kernel writes
  if (MODE >= 1) asm volatile("griddepcontrol.wait;" ::: "memory");
  const unsigned x = __ldcg(token + (blockIdx.x + 1) % gridDim.x);
  unsigned sum = 0;
  for (int at = first; at < last; at += U * 512) {
    if (MODE < 3 || at != first) fetch(at);
#pragma unroll
    for (int u = 0; u < U; ++u) sum += (v[u].x ^ x) + v[u].y + v[u].z + v[u].w;
  }
  __shared__ unsigned partial[16];
  sum = __reduce_add_sync(~0u, sum);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < 16) sum = __reduce_add_sync(0xffff, partial[threadIdx.x]);
  if (threadIdx.x == 0) token[blockIdx.x] = sum;
}
"""
LAUNCHES = ["plain", "pdl", "pdl+l2-prefetch", "pdl+early-load", "pdl+both"]


def checked(result: tuple) -> Any:
    if int(result[0]):
        raise RuntimeError(result[0])
    return result[1] if len(result) > 1 else None


def cubin(mode: int) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"floor.cu", 0, [], []))
    options = [b"-arch=sm_90a", b"-std=c++17", b"-DMODE=%d" % mode]
    checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
    image = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, image))
    return image


@lru_cache
def function(mode: int) -> driver.CUfunction:
    module = checked(driver.cuModuleLoadData(cubin(mode)))
    return checked(driver.cuModuleGetFunction(module, b"stream"))


def launch(mode: int, blocks: int, weight: torch.Tensor, token: torch.Tensor) -> None:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 512, 1, 1
    config.hStream = torch.cuda.current_stream().cuda_stream
    if mode:
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [pdl], 1
    values = weight.data_ptr(), token.data_ptr(), weight.numel() // 4
    types = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    checked(driver.cuLaunchKernelEx(config, function(mode), (values, types), 0))


def main(sizes: list[int]) -> None:
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    token = torch.zeros(2 * sms, dtype=torch.int32, device="cuda")
    for size in sizes:
        random = partial(torch.randint, 1 << 30, (size // 4,), dtype=torch.int32, device="cuda")
        weights = [random() for _ in range(copies_needed(size))]
        for mode, name in enumerate(LAUNCHES):
            best = min(
                microseconds([partial(launch, mode, blocks, w, token) for w in weights])
                for blocks in (sms, 2 * sms)
            )
            print(size, name, f"{best:.2f}", sep=",", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [1 << bits for bits in range(20, 28)])
