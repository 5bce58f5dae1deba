"""Inputs, checks and benchmarks for vsa."""
