"""Inputs, checks and benchmarks for sconv."""
