"""Sweeps the kernels for 4-bit codebook weights and activations."""

from generators.command import main

if __name__ == "__main__":
    raise SystemExit(main(["w4a4"]))
