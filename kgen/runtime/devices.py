"""Which GPU, if any, runs the kernels for a torch device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch

from kgen.errors import ArgumentError, DeviceError
from kgen.jit.driver import Card, Gpu
from kgen.jit.program import HOPPER, checked_arch
from kgen.weight.storage import checked_device


class _Cards(dict[torch.device, Card | None]):
    """Maps a tensor's device to its card, or to None where the PyTorch reference does the work."""

    def __missing__(self, device: torch.device) -> Card | None:
        if device.type in ("cpu", "meta"):
            return self.setdefault(device, None)
        if device.type != "cuda" or torch.version.hip:
            raise ArgumentError(f"device must be an NVIDIA GPU or the CPU; got {device}")
        torch.cuda.init()
        # torch.cuda.current_stream() would cost more than the launch itself.
        current_stream = partial(torch._C._cuda_getCurrentRawStream, device.index)
        return self.setdefault(device, Card(device.index, current_stream))


CARDS = _Cards()


def gpu_for(device: torch.device) -> Gpu | None:
    """Where this thread's kernels for `device` run just now."""
    card = CARDS[device]
    return None if card is None else card.current()


def required_gpu(device: torch.device | str | int | None) -> Gpu:
    """The card behind `device`, by default the current one."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    if gpu := gpu_for(checked_device(default if device is None else device)):
        return gpu
    if device is None:
        raise DeviceError('PyTorch sees no GPU: to compile without one, name a target such as arch="sm_90a"')
    raise ArgumentError(f"device must be a CUDA device; got {device}")


@cache
def _standing_in(card: Card, arch: str) -> Card:
    return card if arch == card.arch else Card(card.index, card.current_stream, arch)


@contextmanager
def standing_in(arch: str) -> Iterator[Gpu]:
    """For sweeps and benchmarks: the current GPU, a Hopper, picks and runs another target's kernels."""
    device, arch = checked_device("cuda"), checked_arch(arch)
    card = CARDS[device]
    if card is None or card.arch not in (HOPPER, arch):
        raise DeviceError(f"only {HOPPER} has all that the kernels of {arch} use")
    CARDS[device] = _standing_in(card, arch)
    try:
        yield required_gpu(device)
    finally:
        CARDS[device] = card
