"""Sweeps the kernels for 4-bit weights and int8 activations."""

from generators.command import main

FAMILY = ["w4a8"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
