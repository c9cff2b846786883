"""Sweeps the kernels for int8 weights and activations."""

from generators.command import main

if __name__ == "__main__":
    raise SystemExit(main(["w8a8"]))
