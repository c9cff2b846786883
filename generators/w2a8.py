"""Sweeps the kernels for 2-bit weights and int8 activations, BitNet's layout included."""

from generators.command import main

FAMILY = ["w2a8"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
