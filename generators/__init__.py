"""Enumerates kgen's kernels, and emits, compiles and checks them. docs/testing.md describes the sweeps."""

from generators.scale_layouts import enumerate_k_grouped_sf_layout, enumerate_sf_layout

__all__ = ["enumerate_k_grouped_sf_layout", "enumerate_sf_layout"]
