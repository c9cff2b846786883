"""Sweeps the kernels for 4-bit integer weights and 8-bit activations."""

from generators.command import main

FAMILY = ["w4a8", "w4afp8"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
