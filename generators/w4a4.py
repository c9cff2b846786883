"""Sweeps the kernels for 4-bit codebook weights and activations."""

from generators.command import main

FAMILY = ["w4a4"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
