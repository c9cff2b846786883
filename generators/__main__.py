"""Sweeps every family of kernels, and the formats that installed packages announce."""

from generators.command import main
from kgen.formats.registry import known_schemes

if __name__ == "__main__":
    raise SystemExit(main(known_schemes()))
