"""Latent attention: sparse prefill, sparse decode and dense decode."""
