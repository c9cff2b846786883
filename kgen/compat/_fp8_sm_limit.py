"""DeepGEMM's limit on the SMs that its kernels fill, which leaves the rest to communication kernels."""

from __future__ import annotations

import torch

from kgen.common.sizes import checked_size
from kgen.errors import DeviceError
from kgen.jit.driver import Gpu
from kgen.runtime.devices import gpu_for

_limit: int | None = None  # one for the process, as in DeepGEMM


def get_num_sms() -> int:
    """The limit, or else all the SMs of the current GPU."""
    whole = _current_gpu().sm_count
    return min(_limit or whole, whole)


def set_num_sms(new_num_sms: int) -> None:
    """Later GEMMs and casts size their grids for this many SMs."""
    global _limit
    whole = _current_gpu().sm_count
    count = checked_size("new_num_sms", new_num_sms, 1, whole)
    _limit = count if count < whole else None


def limited_gpu(device: torch.device) -> Gpu | None:
    gpu = gpu_for(device)
    return gpu.limited_to(_limit) if _limit and gpu else gpu


def _current_gpu() -> Gpu:
    device = torch.device(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
    if gpu := gpu_for(device):
        return gpu
    raise DeviceError("get_num_sms and set_num_sms need a GPU; PyTorch sees none")
