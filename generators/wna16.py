"""Sweeps the kernels for weights of 1 to 8 bits and 16-bit activations."""

from generators.command import main

FAMILY = [f"w{bits}a16" for bits in range(1, 9)]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
