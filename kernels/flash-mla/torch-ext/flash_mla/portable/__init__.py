"""The Triton path: every GPU, every shape and stride, and the interpreter."""

from .weights import fill_round

__all__ = ["fill_round"]
