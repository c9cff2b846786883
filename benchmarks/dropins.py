"""Time the drop-ins on their originals' shapes, each beside what it is judged against.

The BitNet and GPTQ kernels have no adapter: name the results/*-originals.csv of this kind of card for their
times. DeepGEMM's packing is timed here if it imports. OrbitQuant is in run.py. Exits with 1 on any miss.
"""

from __future__ import annotations

import argparse
import copy
import csv
import importlib.util
import itertools
import statistics
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from peers import checked, int8, nibbles, normal, uniform
from suite import CASES, WEIGHT_BITS, Case
from timing import Call, copies_needed, microseconds

import kgen
from kgen.compat import bitnet, deep_gemm, gptq, infinicore

Recorded = Mapping[tuple[str, ...], float]

GEMM_SLACK = 1.1  # of kgen.linear's time
# DeepGEMM's own packing on an H200, in profiled µs: (groups, mn, k) -> row-major and column-major input.
PACKING = {(1, 4096, 7168): (2.8, 3.5), (1, 4097, 7296): (3.1, 9.9), (4, 8192, 7168): (6.3, 24.6)}
SLOW_PACKING = {(1, 4097, 7296), (4, 8192, 7168)}  # where column-major input must take half the time


class Row(NamedTuple):
    case: str
    ours: float
    others: dict[str, float]
    limit: float | None  # None where there is nothing to judge by


def label(case: Case) -> str:
    return ",".join(map(str, case))


def linear_time(
    case: Case, w: kgen.Weight, x: torch.Tensor | kgen.Activation, bias: torch.Tensor | None = None
) -> float:
    copies = copies_needed(case.weight_bytes)
    return microseconds([partial(kgen.linear, x, copy.deepcopy(w), bias) for _ in range(copies)])


def against_original(case: Case, variant: str, ours: float, linear: float, recorded: Recorded) -> Row:
    original = recorded.get((*map(str, case), variant))
    others = {"kgen.linear": linear} | ({variant: original} if original else {})
    return Row(label(case), ours, others, original)


def bitnet_rows(case: Case, recorded: Recorded) -> Iterator[Row]:
    x, codes, ones = int8(case.m, case.k), int8(case.n, case.k).sign(), normal(6).fill_(1)
    packed, want = bitnet.convert_weight_int8_to_int2(codes), x.float() @ codes.float().T
    run = partial(bitnet.bitnet_int8xint2_linear, x, s=ones[:1], ws=ones, ret=normal(case.m, case.n))
    calls = [partial(run, packed.clone()) for _ in range(copies_needed(case.weight_bytes))]
    w = kgen.Weight.from_codes("w2a8", codes, ones[:1])
    linear = linear_time(case, w, kgen.Activation(x, uniform(case.m), "w2a8", torch.bfloat16))
    yield against_original(case, "bitnet", microseconds(checked(calls, want, 0.005)), linear, recorded)


def gptq_rows(case: Case, recorded: Recorded) -> Iterator[Row]:
    _, scheme, m, n, k = case
    bits = WEIGHT_BITS[scheme]
    linear = linear_time(case, kgen.quantize(normal(n, k), scheme, group_size=None), normal(m, k))
    mat, zeros = nibbles(k * bits // 32, 4 * n).view(torch.int32), nibbles(1, n * bits // 8).view(torch.int32)
    mats, scales = [mat.clone() for _ in range(copies_needed(case.weight_bytes))], uniform(n)
    variants = [("gptq-f32", "", torch.float32, ()), ("gptq-f16", "_faster", torch.float16, (k // 2,))]
    for variant, suffix, dtype, height in variants[: 1 if bits == 8 else 2]:
        run = getattr(gptq, f"vecquant{bits}matmul{suffix}")
        vec, mul = normal(m, k, dtype=dtype), torch.zeros(m, n, device="cuda")
        calls = [partial(run, vec, each, mul, scales, zeros, k, *height) for each in mats]
        calls[0]()
        want = torch.zeros(1, 64)  # a corner, by the reference
        corner = vec[-1:], mat[:, :64], want, scales[:64], zeros[:, : 2 * bits]
        run(*(tensor.cpu() for tensor in corner), k, *height)
        if not (mul[-1:, :64].cpu() - want).norm() < 1e-5 * want.norm():
            raise ArithmeticError(f"wrong answer from {run.__name__}")
        yield against_original(case, variant, microseconds(calls), linear, recorded)


def infinicore_rows(case: Case, recorded: Recorded) -> Iterator[Row]:
    codes, scales, bias = int8(case.n, case.k), uniform(case.n), normal(case.n)
    q, scale = infinicore.per_token_quant_int8(normal(case.m, case.k))
    w, x = kgen.Weight.from_codes("w8a8", codes, scales), kgen.Activation(q, scale, "w8a8", torch.bfloat16)
    calls = [
        partial(infinicore.scaled_mm, q, codes.clone().T, scale, scales.clone(), torch.bfloat16, bias)
        for _ in range(copies_needed(case.weight_bytes))
    ]
    ours, linear = (
        microseconds(checked(calls, kgen.linear(x, w, bias).float(), 1e-6)),
        linear_time(case, w, x, bias),
    )
    yield Row(label(case), ours, {"kgen.linear": linear}, GEMM_SLACK * linear)


def deep_gemm_rows(case: Case, recorded: Recorded) -> Iterator[Row]:
    tokens, d = normal(case.m, case.k), normal(case.m, case.n)
    q, sf = deep_gemm.per_token_cast_to_fp8(tokens, False)
    a = q, deep_gemm.get_mn_major_tma_aligned_tensor(sf)
    codes, scales = deep_gemm.per_block_cast_to_fp8(normal(case.n, case.k), False)
    w = kgen.Weight.from_codes("fp8", codes, scales)
    x = kgen.quantize_activation(tokens, w)

    def run(b: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        deep_gemm.fp8_gemm_nt(a, b, d)
        return d

    calls = [partial(run, (codes.clone(), scales.clone())) for _ in range(copies_needed(case.weight_bytes))]
    ours, linear = microseconds(checked(calls, kgen.linear(x, w).float(), 0.004)), linear_time(case, w, x)
    yield Row(label(case), ours, {"kgen.linear": linear}, GEMM_SLACK * linear)


def profiled_microseconds(call: Call) -> float:
    """The packing kernel's own duration after an L2 flush, which is how DeepGEMM's figures are taken."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(20):
            flush.zero_()
            call()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if "pack_fp32_into_ue8m0" in event.name]
    # For some layouts DeepGEMM runs PyTorch's kernels instead of its own.
    return statistics.median(event.time_range.elapsed_us() for event in kernels) if kernels else float("nan")


def packing_rows() -> Iterator[Row]:
    original = None
    if importlib.util.find_spec("deep_gemm"):
        original = importlib.import_module("deep_gemm").utils.get_mn_major_tma_aligned_packed_ue8m0_tensor
    for shape, by_column in itertools.product(PACKING, (False, True)):
        groups, mn, k = shape
        sf = uniform(groups * mn * k // 128).log2().ceil().exp2().view(groups, mn, -1).squeeze(0)
        sf = sf.mT.contiguous().mT if by_column else sf
        pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
        if not torch.equal(pack(sf).cpu(), pack(sf.cpu())):
            raise ArithmeticError(f"wrong packing of {shape}")
        name = f"ue8m0,{groups},{mn},{k},{'column' if by_column else 'row'}-major"
        share = 0.5 if by_column and shape in SLOW_PACKING else 1
        others = {"recorded": PACKING[shape][by_column]}
        if original:
            others["deep_gemm kernel"] = profiled_microseconds(partial(original, sf))
        yield Row(
            f"{name},profiled", profiled_microseconds(partial(pack, sf)), others, share * others["recorded"]
        )
        inputs = [sf.clone() for _ in range(copies_needed(sf.nbytes))]
        others = {"deep_gemm": microseconds([partial(original, each) for each in inputs])} if original else {}
        ours = microseconds([partial(pack, each) for each in inputs])
        yield Row(f"{name},graph", ours, others, share * others["deep_gemm"] if original else None)


GEMMS = {"bitnet": bitnet_rows, "gptq": gptq_rows, "infini": infinicore_rows, "deepseek": deep_gemm_rows}


def rows_of(suites: list[str], recorded: Recorded) -> Iterator[Row]:
    for case in CASES:
        if case.suite in suites:
            yield from GEMMS[case.suite](case, recorded)
    if "ue8m0" in suites:
        yield from packing_rows()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recorded", nargs="*", type=Path, help="CSV files with the originals' times")
    parser.add_argument("--only", nargs="+", choices=[*GEMMS, "ue8m0"], default=[*GEMMS, "ue8m0"])
    args = parser.parse_args()
    lines = [line for path in args.recorded for line in csv.reader(path.read_text().splitlines()) if line]
    recorded = {tuple(line[:-1]): float(line[-1]) for line in lines}
    misses = 0
    for row in rows_of(args.only, recorded):
        verdict = "" if row.limit is None else "ok" if row.ours <= row.limit else "MISS"
        misses += verdict == "MISS"
        others = ", ".join(f"{name} {time:.2f}" for name, time in row.others.items())
        print(f"{row.case:44} {row.ours:9.2f} µs  {verdict:4}  {others}", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
