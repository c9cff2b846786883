"""The tuner behind `python -m kgen.tune`."""
