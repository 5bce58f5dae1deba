"""The Triton path: every GPU, every shape and stride, and the interpreter."""

from .attention import sparse_decode, sparse_prefill
from .cache import read_cache, write_cache

__all__ = ["read_cache", "sparse_decode", "sparse_prefill", "write_cache"]
