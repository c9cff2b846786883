"""Quantized checkpoints: a module for each file format. Only `reader` and `stored` import torch."""
