"""Sweeps the kernels for int8 weights and activations."""

from generators.command import main

FAMILY = ["w8a8"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
