"""Sparse prefill's gradients in Gluon; `protocol` says who signals what."""
