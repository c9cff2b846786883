"""What GPUs and driver this machine has, found without torch or a context, and never raising."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Card:
    name: str
    major: int
    minor: int


@dataclass(frozen=True)
class Machine:
    driver_version: int | None = None
    cards: list[Card] = field(default_factory=list)
    trouble: str | None = None  # why a driver that is there shows no card


def machine() -> Machine:
    from cuda.bindings import driver as cuda

    try:
        failed, version = cuda.cuDriverGetVersion()
    except (RuntimeError, OSError):  # no libcuda
        return Machine()
    if failed or not version:
        return Machine()
    (failed,) = cuda.cuInit(0)
    if failed:
        return Machine(version, trouble=cuda.CUresult(failed).name)
    attribute = cuda.CUdevice_attribute
    cards = []
    for index in range(cuda.cuDeviceGetCount()[1] or 0):
        _, device = cuda.cuDeviceGet(index)
        _, name = cuda.cuDeviceGetName(256, device)
        _, major = cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        _, minor = cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        label = (name or b"unnamed").partition(b"\0")[0].decode(errors="replace")
        cards.append(Card(label, major or 0, minor or 0))
    return Machine(version, cards)
