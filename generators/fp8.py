"""Sweeps the kernels for e4m3 weights and activations, in each scale layout."""

from generators.command import main

FAMILY = ["fp8"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
