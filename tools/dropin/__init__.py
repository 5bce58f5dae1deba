"""Builds, checks and benchmarks the kernels of dropin-kernels."""
