"""Sweeps the kernels for e4m3 weights, in each scale layout, against e4m3 or 16-bit activations."""

from generators.command import main

FAMILY = ["fp8", "fp8a16", "mxfp8"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
