"""What the compiler, the cache and the driver know of a kernel, and of the GPUs it can target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from kgen.errors import ArgumentError, DeviceError

Launch = Callable[[int, int, bytes], None]  # blocks along x, blocks along y, the argument struct

HOPPER = "sm_90a"

# The most dynamic shared memory that one block may ask for.
SHARED_BYTES = {
    "sm_80": 163 << 10,
    "sm_86": 99 << 10,
    "sm_87": 163 << 10,
    "sm_89": 99 << 10,
    HOPPER: 227 << 10,
    "sm_100": 227 << 10,
    "sm_103": 227 << 10,
    "sm_120": 99 << 10,
    "sm_121": 99 << 10,
}
ARCHITECTURES = tuple(SHARED_BYTES)

# A typical card of each architecture. The set of kernels must not depend on the card at hand.
TYPICAL_SMS = {
    "sm_80": 108,
    "sm_86": 84,
    "sm_87": 16,
    "sm_89": 128,
    HOPPER: 132,
    "sm_100": 148,
    "sm_103": 148,
    "sm_120": 170,
    "sm_121": 48,
}

# A cubin also runs on later cards of its major version, but that promise leaves out Tegra and Hopper's own
# instructions. 10.1 is Thor, which CUDA 13 renamed 11.0.
_NOT_BINARY_COMPATIBLE = (87, 90, 101)


@dataclass(frozen=True)
class Program:
    """One `extern "C"` kernel that takes one struct by value."""

    name: str
    source: str
    arch: str
    threads: int
    shared_bytes: int
    cluster: int = 1  # blocks in a cluster, along x; the source declares the same
    carveout: int = 0  # the shared bytes that it would have an SM set aside, or 0 for the driver's choice


def stand_in(arch: str, program: Program) -> Program:
    """Another target's source, to be compiled for `arch` and held to the shared memory that its SMs have."""
    if program.arch == arch:
        return program
    return replace(program, arch=arch, carveout=SHARED_BYTES[program.arch])


def capability(arch: str) -> int:
    """The compute capability as one number: 90 for sm_90a."""
    return int(arch.removeprefix("sm_").removesuffix("a"))


def checked_arch(arch: object) -> str:
    if arch == "sm_90":
        return HOPPER
    if not isinstance(arch, str) or arch not in ARCHITECTURES:
        raise ArgumentError(f"arch must be one of {', '.join(ARCHITECTURES)}; got {arch!r}")
    return arch


def arch_for(major: int, minor: int) -> str:
    """The newest target whose cubins run on a card of this compute capability."""
    own, known = 10 * major + minor, {capability(arch): arch for arch in ARCHITECTURES}
    if own in known:
        return known[own]
    older = [each for each in known if 10 * major <= each < own and each not in _NOT_BINARY_COMPATIBLE]
    if older and own not in _NOT_BINARY_COMPATIBLE:
        return known[max(older)]
    if own < min(known):
        reason = "it lacks cp.async and bfloat16 tensor cores"
    elif own in _NOT_BINARY_COMPATIBLE:
        reason = "a Tegra runs only code that was compiled for it"
    else:
        reason = "code for those does not run on another generation, so it needs a later kgen"
    raise DeviceError(
        f"kgen runs on {', '.join(ARCHITECTURES)}; this GPU has compute capability {major}.{minor}: {reason}"
    )
