"""Inputs, checks and benchmarks for the indexer."""
