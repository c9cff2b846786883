"""Compiles, stores, loads and launches kernels. It knows nothing of GEMM."""
