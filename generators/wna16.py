"""Sweeps the kernels for 2-, 3-, 4- and 8-bit weights and 16-bit activations."""

from generators.command import main

FAMILY = ["w2a16", "w3a16", "w4a16", "w8a16"]

if __name__ == "__main__":
    raise SystemExit(main(FAMILY))
