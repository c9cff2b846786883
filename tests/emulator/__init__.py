"""Runs kgen's rendered CUDA source on the CPU, looking for trouble. docs/testing.md describes it."""

from tests.emulator.build import EmulatorError
from tests.emulator.gpu import EmulatedGpu, KernelFault, emulated

__all__ = ["EmulatedGpu", "EmulatorError", "KernelFault", "emulated"]
