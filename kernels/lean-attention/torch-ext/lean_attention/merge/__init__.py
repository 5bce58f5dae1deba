"""Combining attention over disjoint shards of each request's tokens."""
