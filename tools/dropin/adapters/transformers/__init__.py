"""Transformers' models on these kernels."""
