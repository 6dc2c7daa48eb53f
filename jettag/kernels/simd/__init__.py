"""SIMD types, matrix products and threading for the Numba kernels."""
