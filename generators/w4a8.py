"""Sweeps the kernels for 4-bit weights and int8 activations."""

from generators.command import main

if __name__ == "__main__":
    raise SystemExit(main(["w4a8"]))
