"""The Triton path: every GPU, every shape and stride, and the interpreter."""

from .attention import attend
from .cache import read_cache, write_cache

__all__ = ["attend", "read_cache", "write_cache"]
