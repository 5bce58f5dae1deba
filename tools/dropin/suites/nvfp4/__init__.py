"""Inputs, checks and benchmarks for nvfp4."""
