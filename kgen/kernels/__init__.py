"""Describes kernels and renders their source. None of it needs torch or a GPU."""
