"""This package is the seam to Triton's internals: it records, compiles, loads and launches Triton kernels."""
