"""Sparse prefill's gradients in Triton: every GPU, every shape and stride, and the interpreter."""
