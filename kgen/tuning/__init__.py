"""The tuner behind `python -m kgen.tune`, and `kgen.warmup`."""
