"""Sweeps the kernels for e4m3 weights and activations, in each scale layout."""

from generators.command import main

if __name__ == "__main__":
    raise SystemExit(main(["fp8"]))
