"""Sweeps every family of kernels."""

from generators.command import main
from kgen.formats import SCHEMES

if __name__ == "__main__":
    raise SystemExit(main(list(SCHEMES)))
