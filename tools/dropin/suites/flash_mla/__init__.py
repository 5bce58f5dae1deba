"""Inputs, checks and benchmarks for flash-mla."""
