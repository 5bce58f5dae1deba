"""Inputs, checks and benchmarks for lean-attention."""
