"""Sweeps the kernels for 4-bit floats and tables."""

from generators.command import main

FAMILY = ["mxfp4", "nvfp4", "nf4", "fp4"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
